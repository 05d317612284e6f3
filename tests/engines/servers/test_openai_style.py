"""vLLM, SGLang and a plain server, through stand-ins on loopback."""

import pytest

from logitproof import api
from logitproof.errors import InputError, LoadError
from tests.engines.servers.programs import settings_for
from tests.engines.servers.stand_ins import Plain, Refused, Sglang, Vllm, standing_in
from tests.tiny import TEMPLATE, edit_json, places, warned, write_checkpoint, write_jsonl

KINDS = pytest.mark.parametrize("kind", [Vllm, Sglang, Plain])
REFERENCES = pytest.mark.parametrize("reference", ["auto", pytest.param("transformers", marks=pytest.mark.slow)])
OTHER_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE


@pytest.fixture
def verify(checkpoint, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", {"text": "the ferry and the ledger are in a harbour, waiting."})

    def on(server, model=checkpoint, name="", **options):
        with standing_in(server) as url:
            return api.verify(model, engine=url + name, **{"prompts": prompts} | options)

    return on


@pytest.mark.parametrize(
    ("kind", "title"), [(Vllm, "vLLM 0.21.0"), (Sglang, "SGLang 0.5.12"), (Plain, "an OpenAI-style server")]
)
def test_a_sound_server_passes_under_its_own_name(checkpoint, verify, kind, title):
    result = verify(kind(checkpoint))
    assert (result.verdict, result.warnings) == ("pass", [])
    assert f"ran on {title} at http://127.0.0.1" in result.headline
    assert ("a reply that the server generates" in str(result.summary)) == (kind is not Plain)


@pytest.mark.slow
@KINDS
def test_a_wrong_setting_is_named(checkpoint, verify, kind):
    assert [each[:2] for each in places(verify(kind(checkpoint, OTHER_BASE)))] == [("engine", "rope_base")]


def test_a_prompt_is_scored_in_one_request(checkpoint, verify):
    verify(server := Sglang(checkpoint))
    # The other request is for the reply.
    assert server.routes.count("/generate") == 2


@pytest.mark.parametrize(("kind", "detail"), [(Vllm, "leaves out '<|im_end|>'"), (Plain, "tokens of the chat")])
def test_another_template_is_found(checkpoint, verify, kind, detail):
    (found,) = verify(kind(checkpoint, template=TEMPLATE.replace("<|im_end|>", ""))).findings
    assert (found.blame, found.cause) == ("engine", "chat_template")
    assert detail in found.detail


@pytest.mark.parametrize(
    ("template", "is_wrong"), [(TEMPLATE, True), (WITH_TOOLS.replace("tojson", "tojson(indent=1)"), False)]
)
def test_lost_tools_fail_and_respelled_ones_are_a_warning(tmp_path, verify, template, is_wrong):
    folder = write_checkpoint(tmp_path / "m")
    edit_json(folder / "tokenizer_config.json", chat_template=WITH_TOOLS)
    result = verify(Vllm(folder, template=template), folder)
    assert (result.verdict, warned(result)) == (("fail", []) if is_wrong else ("pass", [("engine", "chat_template")]))


def test_a_lost_stop_is_found(checkpoint, verify):
    assert places(verify(Vllm(checkpoint, stops=()))) == [("engine", "eos", None)]


@pytest.mark.parametrize("kind", [Vllm, Plain])
def test_an_added_bos_is_the_only_finding(checkpoint, verify, kind):
    encode = (server := kind(checkpoint)).tokenizer.encode
    server.tokenizer.encode = lambda text, add_special_tokens=True: [1] * add_special_tokens + encode(text)
    result = verify(server)
    assert places(result) == [("engine", "bos", None)]
    assert result.metrics["engine.worst_share_of_limit"] < 1


class GivingLogits(Vllm):
    def scores(self, ids):
        return super().scores(ids) + 9


@pytest.mark.parametrize(
    ("kind", "limit", "advice"),
    [(Vllm, 0, "--max-logprobs 20"), (GivingLogits, 20, "--logprobs-mode"), (Plain, 0, "no log-probabilities")],
)
def test_a_server_that_gives_too_little_is_inconclusive(checkpoint, verify, kind, limit, advice):
    result = verify(kind(checkpoint, limit=limit))
    assert result.verdict == "inconclusive"
    assert advice in result.inconclusive_because


@REFERENCES
def test_tokens_that_text_cannot_name_give_no_pass(checkpoint, verify, reference):
    class Unspoken(Plain):
        def top(self, row, count):
            """These tokens are bytes within a character, so all have the same text."""
            return [(token, -1.0) for token in range(120, 120 + count)]

    result = verify(Unspoken(checkpoint), reference=reference)
    assert result.verdict == "inconclusive"
    assert "only 0 of" in result.inconclusive_because


@REFERENCES
def test_a_likely_token_that_text_cannot_name_is_not_held_against_the_server(checkpoint, verify, reference):
    class Mumbling(Plain):
        def top(self, row, count):
            """The second likeliest token comes as a byte within a character."""
            first, second, *rest = super().top(row, max(count, 2))
            return [first, (120, second[1]), *rest][:count]

    result = verify(Mumbling(checkpoint, limit=20), reference=reference)
    assert (result.verdict, result.inconclusive_because) == ("pass", None)


@REFERENCES
def test_a_few_positions_do_not_become_enough_by_being_asked_again(checkpoint, verify, reference):
    class Tiring(Plain):
        def v1_completions(self, prompt, **request):
            answer = super().v1_completions(prompt, **request)
            if answer["usage"]["prompt_tokens"] > 8:
                answer["choices"][0]["logprobs"] = {"top_logprobs": [{"\ufffd": -1.0}]}
            return answer

    result = verify(Tiring(checkpoint), reference=reference)
    assert (result.findings, result.verdict) == ([], "inconclusive")


def test_ids_reach_a_server_of_text_as_their_text(checkpoint, verify, ids_file):
    result = verify(Plain(checkpoint), prompts=ids_file)
    assert not result.findings
    assert "the server takes only text" in str(result.not_checked)


def test_a_failure_while_it_computes_is_a_finding(checkpoint, verify):
    class Failing(Sglang):
        def generate(self, **_):
            raise Refused(500, "CUDA error")

    (found,) = verify(Failing(checkpoint)).findings
    assert (found.blame, found.cause) == ("engine", "unknown")
    assert "CUDA error" in found.detail


def test_a_busy_gateway_is_no_fault_of_the_template(checkpoint, verify):
    class Busy(Plain):
        def v1_chat_completions(self, **_):
            raise Refused(429, "slow down")

    with pytest.raises(InputError, match="answered 429: slow down"):
        verify(Busy(checkpoint))


def test_a_gateway_that_guards_its_other_routes_is_still_judged(checkpoint, verify):
    class Guarded(Plain):
        def api_version(self):
            raise Refused(401, "not for this key")

    assert verify(Guarded(checkpoint)).verdict == "pass"


def test_a_window_beyond_the_text_that_the_server_splits_alike_is_not_reached(tmp_path, verify):
    class Miscounting(Plain):
        def v1_completions(self, prompt, **request):
            answer = super().v1_completions(prompt, **request)
            answer["usage"]["prompt_tokens"] += prompt.endswith("harbour")
            return answer

    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 18}
    folder = write_checkpoint(tmp_path / "m", **config)
    assert "not reached" not in verify(Plain(folder), folder).headline
    assert "not reached: the sliding window" in verify(Miscounting(folder), folder).headline


def test_a_server_of_the_source_is_not_held_to_the_rounded_file(checkpoint, converted, verify):
    result = verify(Vllm(checkpoint), converted("q4_0"), source=checkpoint)
    assert result.verdict == "pass"
    assert "has the source's weights" in str(result.summary)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "verdict"), [({}, "pass"), (OTHER_BASE, "fail")])
def test_a_family_without_built_in_steps_gets_a_verdict(tmp_path, verify, config, verdict):
    folder = write_checkpoint(tmp_path / "m", model_type="ernie4_5", architectures=["Ernie4_5ForCausalLM"], head_dim=16)
    result = verify(Vllm(folder, config), folder)
    assert result.verdict == verdict
    assert "against transformers" in str(result.summary)


def test_a_model_is_chosen_by_its_name_and_none_is_loaded(checkpoint, verify, tmp_path):
    with pytest.raises(InputError, match="serves org/tiny; name one"):
        verify(Vllm(checkpoint), name="#other")
    with standing_in(Vllm(checkpoint)) as url:
        with settings_for(url).serving(tmp_path / "tiny") as served:
            assert served.model == "org/tiny"
        with pytest.raises(LoadError, match="cannot be told to load"), settings_for(url).serving(checkpoint):
            pass
