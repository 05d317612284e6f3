"""Runs the manual's commands and examples as they are printed, with a small model in SmolLM2's place."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from logitproof import api
from logitproof.engines.llamacpp.process import library_folder
from logitproof.locations import CHECKOUT
from tests.engines.test_server import serving
from tests.tiny import write_checkpoint

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|console|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXIT_CODES = {"fail": 1, "inconclusive": 3}
# They take minutes. `.ci/run` runs the first three, tests/cli/test_project.py the fourth,
# tests/ablation/test_task.py the fifth, and the pipeline the rest.
RUN_ELSEWHERE = re.compile(
    r"make |source |pip install |cd my-project && dvc repro|.*indirect_objects|logitproof accept|.*planted_faults"
    r"|.*check=census"
)


@pytest.fixture
def reader(fresh, ollama):
    """A folder that holds what the manual names, and a home folder with no other models."""
    source = write_checkpoint(fresh / "data/models/small/source", max_position_embeddings=128, num_hidden_layers=3)
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/small.yaml").write_text("name: small\n")
    api.convert(source, gguf := source.with_name("f32.gguf"))
    links = dict.fromkeys(("model.gguf", "path/to/bf16.gguf", "~/models/a.gguf"), gguf) | {"path/to/checkpoint": source}
    # llama-cpp-python installs its headers and libraries as any build does.
    links["path/to/llama.cpp"] = library_folder().parents[1]
    for name, target in links.items():
        Path(name).expanduser().parent.mkdir(parents=True, exist_ok=True)
        Path(name).expanduser().symlink_to(target)
    Path("examples").symlink_to(CHECKOUT / "examples")
    Path("prompts.txt").write_text("the ferry is in the harbour\nbefore winter\nthe tide ledger\n")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_commands_and_examples_run(page, reader, cli):
    text = re.sub(r"(HuggingFaceTB/)?smollm2-135m(-instruct)?", "small", page.read_text(), flags=re.IGNORECASE)
    text = text if torch.cuda.is_available() else text.replace('device="cuda"', 'device="cpu"')
    if "--engine tinygrad" in text and not shutil.which("clang"):
        pytest.skip("tinygrad compiles its kernels with clang")
    names = {}
    if re.search(r"^logitproof .* RUN\b", text, re.MULTILINE):
        for name, ablation in (("RUN", "zero"), ("OTHER_RUN", "mean")):
            done = cli("ablate", "model.gguf", "--prompts", "prompts.txt", "--ablation", ablation, "--json")
            names[name] = json.loads(done.stdout)["run_id"]
    if "\nlogitproof import result" in text:
        api.ablate("model.gguf", prompts="prompts.txt", folder="result")
    with ExitStack() as stack:
        for kind, block in BLOCK.findall(text):
            if kind == "python" and "sys.argv" in block:
                Path("write_trace.py").write_text(block)
            elif kind == "python":
                exec(block, {})
            lines = {"sh": block.splitlines(), "console": re.findall(r"^\$ (.*)", block, re.MULTILINE)}.get(kind, [])
            for line in (line for line in lines if not RUN_ELSEWHERE.match(line)):
                program, *words = (names.get(word, word) for word in shlex.split(line, comments=True))
                if "check=parity" in words and not any(word.startswith("model=") for word in words):
                    words += ["model=small"]
                if program == "llama-server":
                    names["http://127.0.0.1:8080"] = stack.enter_context(serving(words[1]))
                elif program == "python":
                    subprocess.run([sys.executable, *words], check=True)
                else:
                    done = cli(*words)
                    printed = block.split(line)[1].splitlines()[1:2] if kind == "console" else []
                    headline = next((each for each in printed if not each.startswith("$")), None)
                    code = next((code for word, code in EXIT_CODES.items() if word in (headline or "")), 0)
                    assert (program, done.exit_code) == ("logitproof", code), line + done.output
                    assert headline in (None, done.stdout.partition("\n")[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
