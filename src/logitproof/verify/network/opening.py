"""Opens a checkpoint on its own weights, or a GGUF on the file's weights in the layout of its source."""

from contextlib import closing
from dataclasses import replace

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.pairing import Pair, PairSearch
from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.any_family.watched import EngineResult, WatchedNetwork
from logitproof.engines.executor import block_by_block
from logitproof.engines.feeds import PLAIN
from logitproof.engines.llamacpp.engine import LlamaCppEngine
from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.engines.probes import spread_ids
from logitproof.errors import EngineError, InputError
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.results.comparison import Comparison
from logitproof.verify.by_value.failure import judged_stages
from logitproof.verify.by_value.judge import ValueJudge
from logitproof.verify.engine.summary import doubts
from logitproof.verify.file.weights.learned import learn_map
from logitproof.verify.network.from_config import ConfigFit
from logitproof.verify.with_transformers import network_on_file, require_running

_PROBE_TOKENS = 37
_UNCHECKED = "Warning: transformers could not be held to llama.cpp on this file, so the results may not be the file's"


def open_network(model: ModelFiles, source: ModelFiles | None) -> tuple[LazyNetwork, list[str]]:
    """Also returns what a report should say of where the weights come from."""
    if model.gguf and (model.pooling or not model.extent.vocab_size):
        raise InputError(f"{model.path} is of no native family and predicts no tokens, so it can only be verified")
    if not model.gguf:
        return _predicting(LazyNetwork(model.path)), []
    if source is None or source.gguf:
        raise InputError(
            f"{model.path}: this {model.gguf.architecture!r} GGUF has no native reference; "
            "give its checkpoint, or a folder with its config.json, as --source"
        )
    token_ids = spread_ids(model.extent.vocab_size, min(_PROBE_TOKENS, model.extent.context_length))
    if not source.has_weights:
        return _from_config(model, source, token_ids)
    network, notes = _through_map(model, source, token_ids)
    try:
        shown = _in_llamacpp(model, token_ids)
    except EngineError as error:
        return network, [f"{_UNCHECKED}: {error}.", *notes]
    with closing(shown):
        remedy = "`logitproof verify` with this --source finds out why, and the checkpoint can be run by itself"
        return network, [_agreement(network, model, token_ids, shown, remedy), *notes]


def _predicting(network: LazyNetwork) -> LazyNetwork:
    if network.module.get_output_embeddings() is None:
        raise InputError(f"{network.folder} is of no native family and predicts no tokens, so it can only be verified")
    require_running(WatchedNetwork(network, [0, 1], EngineResult()))
    return network


def _through_map(file: ModelFiles, source: ModelFiles, token_ids: list[int]) -> tuple[LazyNetwork, list[str]]:
    learned = learn_map(source, file)
    if not learned.shares_matrices:
        raise InputError(f"{source.path} is another model than {file.path}: they have no matrix in common")
    network = _predicting(network_on_file(source, learned))
    unpaired = {name for name, each in network.parameters.items() if each.sources.keys() & set(learned.only_in_source)}
    used, state = list[str](), None
    for stage in network.stages if unpaired else ():
        state = network.run_stage(token_ids, stage, state)
        used += [name for name in network.reads if name in unpaired and name not in used]
    if not used:
        return network, []
    more = f" and {len(used) - 1} more" if used[1:] else ""
    return network, [f"Warning: the file has no tensor for {used[0]}{more}, so the source's values were used there."]


def _from_config(file: ModelFiles, source: ModelFiles, token_ids: list[int]) -> tuple[LazyNetwork, list[str]]:
    try:
        shown = _in_llamacpp(file, token_ids)
    except EngineError as error:
        raise InputError(
            f"{source.path} has no weights, so only llama.cpp can show how to read the file: {error}"
        ) from error
    with closing(shown):
        fit = ConfigFit(file, source.path)
        _predicting(fit.network)
        network = fit.fit(token_ids, shown)
        remedy = "give the whole checkpoint as --source, with which `logitproof verify` also finds out why"
        notes = [_agreement(network, file, token_ids, shown, remedy)]
    if fit.undecided:
        notes.append(
            f"Warning: {', '.join(fit.undecided)} could be read from the file in other ways, which that prompt "
            "does not tell apart. The whole checkpoint as --source would settle it."
        )
    return network, notes


def _in_llamacpp(file: ModelFiles, token_ids: list[int]) -> ShownValues:
    if not llamacpp_installed():
        raise EngineError("the `llamacpp` extra is not installed")
    with LlamaCppEngine(file, "f32", flash_attention=False, build=None) as engine:
        try:
            return engine.show_values(token_ids, PLAIN, None)
        except EngineError as error:
            # A family may be newer than the pinned llama.cpp. Any other refusal is the file's fault.
            if "unknown model architecture" in str(error):
                raise
            raise InputError(f"{file.path}: {error}; `logitproof verify` names the cause") from error


def _agreement(network: LazyNetwork, file: ModelFiles, token_ids: list[int], shown: ShownValues, remedy: str) -> str:
    """Refuses a network that does not compute llama.cpp's logits. Otherwise it returns a sentence for the report.

    It goes on from each value that both sides have, because a quantized file's rounding would build up and hide a
    fault. Any value may be off by float16's rounding, as on a GPU, since so small a difference changes no result.
    """
    watched, comparisons = WatchedNetwork(network, token_ids, EngineResult()), list[Comparison]()
    search = PairSearch(watched, shown, len(token_ids), {"logits": Pair("logits", network.stages[-1])})
    judge = ValueJudge(watched, replace(shown, rounding=replace(shown.rounding, everywhere="float16")), "")
    with progress_bar("Comparing with llama.cpp", len(network.stages)) as advance:
        for results in block_by_block({"probe": judged_stages(judge, search.pairs, search)}, [network.cache]):
            stage, failures = results["probe"]
            if failures:
                raise InputError(
                    f"{file.path}: on the file's weights, transformers differs from llama.cpp by more than rounding, "
                    f"first at {network.site_in_words(failures[0].site)}, so the results would not be this file's; "
                    f"{remedy}"
                )
            comparisons += stage.comparisons.values()
            advance(1)
    if "logits" not in stage.comparisons or doubts(comparisons, judge.shown.rounding).needed:
        return f"{_UNCHECKED}: rounding leaves some of its values in doubt."
    return f"It ran in transformers on the file's weights, which give llama.cpp's logits on {len(token_ids)} tokens."
