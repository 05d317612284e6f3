"""Judges llama.cpp's own template engine on a file's chat templates, through a llama-server of this machine."""

import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from logitproof.engines.llamacpp.server_program import ServerEnded, identify_server
from logitproof.engines.llamacpp.stand_in import knows_architecture, seen_by_templates, serving_stand_in
from logitproof.engines.registry import BackendSettings, server_at_hand
from logitproof.engines.servers.llama_server import OTHER_JINJA
from logitproof.errors import InputError
from logitproof.formats.files import sha256_text
from logitproof.formats.prompts import Prompt, read_prompts
from logitproof.locations import user_path
from logitproof.model.chat import renderable_chats
from logitproof.model.subject import GenericSubject, Subject
from logitproof.model.template_sandbox import syntax_problem
from logitproof.model.vocabulary import Vocabulary, read_vocabulary
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.tokenizer.renderings import chats_to_ask, compare_renderings, in_one_line
from logitproof.verify.file.tokenizer.stops import only_embeds

_UNCHECKED = "How llama.cpp's own template engine renders the chat template"
_REMEDY = f"To serve this file, {OTHER_JINJA}"
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
_COMPLAINT = re.compile(r"templat[^\n]*?error: (.*?)(\n\d+\.\d+\.|\n\w+ +\w+: |\Z)", re.DOTALL)

_remembered: dict[str, Differences] = {}
"""The reports of this process, by all that decides one. A model's files all have the same template."""


def judge_template_engine(
    subject: Subject | GenericSubject, backend: BackendSettings, prompts: str | None, file_leg: Differences
) -> Differences:
    """Has a llama-server render the chats. `prompts` names the user's own, and `file_leg` holds the known faults."""
    file = subject.model
    # A running server is asked itself, and a trace comes from another engine.
    if not file.gguf or backend.is_external or only_embeds(file, subject.source):
        return Differences()
    if file_leg.failed("chat_template", "metadata") or not (vocabulary := read_vocabulary(file.gguf)).chat_template:
        return Differences()
    if (program := server_at_hand(backend)) is None:
        return _unchecked("no llama-server was found on the PATH, or in the build that --engine names")
    vocabulary, architecture = seen_by_templates(vocabulary), file.gguf.architecture
    own = read_prompts(user_path(prompts)) if prompts else []
    facts = identify_server(program), vocabulary, architecture, [each for each in own if each.messages]
    if (question := sha256_text(repr(facts))) not in _remembered:
        chats = chats_to_ask(vocabulary.templates.values(), own)
        _remembered[question] = _judge(program, vocabulary, architecture, chats)
    return deepcopy(_remembered[question])


def _judge(program: Path, vocabulary: Vocabulary, architecture: str, chats: Sequence[Prompt]) -> Differences:
    # A template that runs out of steps in our sandbox would keep the server busy for good.
    if not (any(renderable_chats(vocabulary, chats)) or syntax_problem(vocabulary.chat_template or "")):
        return _unchecked("the template renders none of the built-in chats")
    report = _ask(program, vocabulary, chats)
    if not report.faults:
        return report
    # A fault counts only in a server that works, and that could serve this file at all.
    plain = vocabulary.model_copy(update={"chat_template": _PLAIN_TEMPLATE, "named_templates": {}})
    if not _ask(program, plain, chats[:1]).summary:
        return _unchecked("the llama-server that was found does not even run a plain template")
    if not knows_architecture(program, architecture):
        return _unchecked(f"the llama-server that was found is too old for the architecture {architecture!r}")
    return report


def _ask(program: Path, vocabulary: Vocabulary, chats: Sequence[Prompt]) -> Differences:
    report, problem = Differences(), "does not start with this chat template"
    try:
        with serving_stand_in(program, vocabulary) as server:
            problem = "crashes or hangs on this chat template"
            return compare_renderings(server, "llama-server", [vocabulary], chats, _REMEDY)
    except ServerEnded as log:
        if complaint := _COMPLAINT.search(str(log)):
            problem += f": {in_one_line(complaint[1])}"
    except InputError as error:
        problem += f": {error}"
    report.fail(finding("engine", "chat_template", f"llama-server {problem}.", remedy=_REMEDY))
    return report


def _unchecked(reason: str) -> Differences:
    return Differences(not_checked=[f"{_UNCHECKED}: {reason}."])
