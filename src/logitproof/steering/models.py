"""Opens a subject for steering, and turns questions into tokens and replies into text."""

from collections.abc import Sequence
from contextlib import ExitStack

from logitproof.ablation.device_parity import device_parity
from logitproof.engines.probes import open_tokenizer
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError
from logitproof.formats.prompts import Message, Prompt
from logitproof.model.chat import render_chat
from logitproof.model.model import NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.model.vocabulary import Vocabulary
from logitproof.steering.native import NativeSteerable
from logitproof.steering.steerable import Steerable
from logitproof.verify.devices import require_passed


def open_steerable(subject: Subject | GenericSubject, device_name: str = "cpu") -> Steerable:
    """Picks the way to steer the model. On a CPU, no weight of a native family is loaded yet."""
    model, device = subject.model, Device(device_name)
    if isinstance(model, NativeModel):
        if device.is_cuda:
            require_passed(device_parity(model, device_name))
        return NativeSteerable(model, device)
    if device.is_cuda:
        raise InputError(f"{model.path} is of no native family, so it runs only on the device cpu")
    from logitproof.steering.hooked import HookedSteerable

    return HookedSteerable(model, subject.source)


class Conversation:
    def __init__(self, subject: Subject | GenericSubject, stack: ExitStack) -> None:
        self._extent, self.tokenizer = subject.model.extent, open_tokenizer(subject.model, subject.source, stack)
        self._vocabulary = vocabulary = self.tokenizer.vocabulary if self.tokenizer else Vocabulary.model_construct()
        listed = getattr(self.tokenizer, "stop_tokens", ())
        self.stop = {*vocabulary.stop_tokens, *listed, *vocabulary.stops_by_spelling()}

    def ask(self, text: str, *, raw: bool = False) -> list[int]:
        if self.tokenizer is None:
            raise InputError("the model has no tokenizer, so it cannot be given text")
        if not text.strip():
            raise InputError("the prompt is empty")
        if raw or self._vocabulary.chat_template is None:
            return self.tokenizer.encode(text, add_special=True)
        switches = {"enable_thinking": False, "thinking": False}
        chat = Prompt("", "", messages=[Message(role="user", content=text)], chat_template_kwargs=switches)
        return self.tokenizer.encode(render_chat(self._vocabulary, chat), add_special=False)

    def room_after(self, prompts: Sequence[Sequence[int]], wanted: int) -> int:
        """Returns how many tokens may be generated within the context, up to `wanted`."""
        for prompt in prompts:
            if problem := self._extent.token_problem(prompt):
                raise InputError(f"the prompt {problem}")
        return min(wanted, self._extent.context_length + 1 - max(map(len, prompts)))

    def spell(self, token_ids: Sequence[int]) -> str:
        return self._vocabulary.spell(token_ids) if self.tokenizer else " ".join(map(str, token_ids))
