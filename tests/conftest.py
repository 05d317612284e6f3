import inspect
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from random import Random

import platformdirs
import pytest
import torch
import transformers
from filelock import FileLock

from logitproof import api
from logitproof.contract.pairs.__main__ import write_pairs
from logitproof.contract.pairs.converter import convert_all, source_package
from logitproof.contract.planting import checkpoints
from logitproof.contract.planting.configs import random_config
from logitproof.contract.planting.wordpiece import write_wordpiece
from logitproof.engines.llamacpp.process import Worker
from logitproof.evidence import database
from logitproof.families import FAMILIES
from logitproof.formats.files import sha256_file, sha256_text
from logitproof.locations import PROMPTS
from tests.tiny import (
    TOKEN_IDS,
    as_architecture,
    edit_json,
    keys_of,
    rewrite_gguf,
    write_checkpoint,
    write_gemma4_tokenizer,
    write_jsonl,
)

# These need a download, or minutes to make.
SLOW_FIXTURES = {"pairs", "berts", "gemma4_vocabulary"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Returns the path of this name, which the first worker to ask fills by calling `make` with it."""
    own = tmp_path_factory.getbasetemp()
    shared = (own if worker_id == "master" else own.parent) / "made once"

    def made(name, make):
        (folder := shared / name).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / "done").exists():
                make(folder / Path(name).name)
                (folder / "done").touch()
        return folder / Path(name).name

    return made


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, made_once):
    """One workspace for all tests. Creating MLflow's database takes seconds, so each new one is a copy of the first."""
    folder, create = tmp_path_factory.mktemp("home") / "a b,c=d%20 é", database._create

    def copy_database(path, artifacts):
        shutil.copy(made_once("mlflow.db", lambda first: create(first, artifacts)), path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITPROOF_HOME", str(folder))
        patch.setattr(database, "_create", copy_database)
        yield folder


@pytest.fixture(scope="session")
def checkpoint(made_once):
    return made_once("tiny/source", write_checkpoint)


@pytest.fixture(scope="session")
def converted(made_once, checkpoint):
    return lambda kind="f32": made_once(f"tiny/{kind}.gguf", lambda path: api.convert(checkpoint, path, type=kind))


@pytest.fixture(scope="session")
def family_checkpoint(made_once):
    """A random model of a native family, saved by transformers."""

    def write(model_type):
        config = random_config(model_type, Random(0))
        return made_once(f"{model_type}/source", lambda path: checkpoints.write_checkpoint(path, config, seed=0))

    return write


@pytest.fixture(params=["cpu", "cuda"])
def device_name(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    return request.param


@pytest.fixture(params=["default", "oneDNN"][: 1 + torch.backends.mkldnn.is_available()])
def either_product(request, monkeypatch):
    """The processor decides which of the two is used, and they lay their results out differently."""
    monkeypatch.setattr("logitproof.engines.streamed.matrices.USES_ONEDNN", request.param == "oneDNN")


@pytest.fixture(scope="session")
def ids_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "ids.jsonl", {"token_ids": TOKEN_IDS})


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Checkpoints with their conversions by llama.cpp's own converter, made once for all workers and sessions."""
    code = [
        *Path(write_pairs.__code__.co_filename).parent.glob("*.py"),
        *(Path(inspect.getfile(each)) for each in (checkpoints, random_config, write_wordpiece)),
    ]
    # The tokenizer is trained on the built-in prompts.
    files = sorted(map(sha256_file, [*code, *PROMPTS.glob("*.jsonl")]))
    libraries = map(version, ("numpy", "safetensors", "tokenizers", "torch", "transformers"))
    kept = platformdirs.user_cache_path("logitproof") / "pairs" / sha256_text(" ".join([*files, *libraries]))[:16]
    kept.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists():
            write_pairs(kept)
    # A test that changed the cached files would mislead every later session.
    return shutil.copytree(kept, tmp_path_factory.mktemp("independent") / "pairs")


@pytest.fixture(scope="session")
def berts(tmp_path_factory):
    """`uncased` and `cased`, each a BERT with its conversion by llama.cpp's own converter."""
    folder = tmp_path_factory.mktemp("berts")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=512, type_vocab_size=3, pad_token_id=1, **sizes)
    for name in ("uncased", "cased"):
        transformers.BertModel(config).save_pretrained(folder / name)
        write_wordpiece(folder / name, lowercase=name == "uncased")
    convert_all(source_package(), [folder / "uncased", folder / "cased"])
    return folder


@pytest.fixture(scope="session")
def gemma4_vocabulary(tmp_path_factory):
    """A checkpoint with a tokenizer like Gemma 4's, and its conversion by llama.cpp's own converter."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "hidden_size_per_layer_input": 0}
    config = {"model_type": "gemma4_text", "vocab_size": 512, "head_dim": 16, "global_head_dim": 32, **sizes}
    config["final_logit_softcapping"] = 30.0
    source = checkpoints.write_checkpoint(tmp_path_factory.mktemp("gemma4") / "source", config, seed=0)
    write_gemma4_tokenizer(source)
    convert_all(source_package(), [source])
    return source, source.with_suffix(".gguf")


@pytest.fixture
def verify_changed(tmp_path, checkpoint, converted, ids_file):
    def verify(keys=None, tensors=None, type_name="f32"):
        path = rewrite_gguf(converted(type_name), tmp_path / "changed.gguf", keys, tensors)
        return api.verify(path, source=checkpoint, engine="none", prompts=ids_file)

    return verify


@pytest.fixture
def verify_own(tmp_path, ids_file):
    """Converts a checkpoint of the test's own, and verifies a changed copy of the file."""

    def verify(source, keys=None, tensors=None):
        api.convert(source, tmp_path / "own.gguf")
        path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "changed.gguf", keys, tensors)
        return api.verify(path, source=source, engine="none", prompts=ids_file)

    return verify


@pytest.fixture
def mended(tmp_path, ids_file):
    """Applies the key changes that a result's findings ask for to `changed.gguf`, and verifies it again."""

    def verify(result, source, engine="none"):
        keys = {key: value for found in result.findings for key, value in keys_of(found.remedy).items()}
        path = rewrite_gguf(tmp_path / "changed.gguf", tmp_path / "mended.gguf", keys)
        return api.verify(path, source=source, engine=engine, prompts=ids_file)

    return verify


@pytest.fixture
def intercept(monkeypatch):
    """Lets `change` see each request, and return other numbers and another payload for it."""

    def patch(change):
        def ask(self, name, *numbers, payload=b"", **options):
            if name == "empty_context":
                self.forget = lambda: real(self, name, *numbers)
            sent, payload = change(self, name, numbers, payload) or (numbers, payload)
            return real(self, name, *sent, payload=payload, **options)

        real = Worker.ask
        monkeypatch.setattr(Worker, "ask", ask)

    return patch


@pytest.fixture
def only_first_families(monkeypatch):
    """Sends real files of the later families down the path for unknown ones, so that both paths can be compared."""
    first = [
        each for each in FAMILIES if each.architecture.startswith(("llama", "qwen2", "qwen3moe", "gemma2", "gpt2"))
    ]
    monkeypatch.setattr("logitproof.model.model.FAMILIES", first)


@pytest.fixture
def no_native_family(monkeypatch):
    """Sends every model down the path for unknown families."""
    monkeypatch.setattr("logitproof.model.model.FAMILIES", [])


@pytest.fixture
def granite(granite_pair, only_first_families):
    """A family with no native reference."""
    return granite_pair


@pytest.fixture(scope="session")
def granite_pair(tmp_path_factory):
    """It is Llama with four multipliers, so its GGUF can be made from Llama's."""
    source = write_checkpoint(tmp_path_factory.mktemp("granite") / "source")
    api.convert(source, llama := source.with_name("llama.gguf"))
    scales = {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.2, "logit_scale": 2.0}
    path = as_architecture(llama, source.with_name("granite.gguf"), "granite", **scales)
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
    named = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    edit_json(source / "config.json", **named, **multipliers, logits_scaling=2.0)
    return source, path


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
