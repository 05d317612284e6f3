"""Generates from one prompt with and without steering vectors."""

import textwrap
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest

from logitproof.errors import InputError
from logitproof.formats.vectors import Vector, read_vector
from logitproof.locations import user_path
from logitproof.model.model import NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.result import CheckResult
from logitproof.steering.facts import FINGERPRINT, has_fingerprint
from logitproof.steering.models import Conversation, open_steerable
from logitproof.steering.settings import SteerSettings


def steer(subject: Subject | GenericSubject, settings: SteerSettings) -> CheckResult:
    vectors = [read_vector(user_path(name)) for name in settings.vectors]
    vectors = [each if settings.alpha is None else replace(each, alpha=settings.alpha) for each in vectors]
    steerable, result = open_steerable(subject), CheckResult()
    steerable.facts.require_fitting(vectors)
    result.summary += steerable.notes
    for vector in vectors:
        # Other families have no one name that every writer of vectors would use.
        hint = vector.metadata.get("controlvector.model_hint")
        if FINGERPRINT in vector.metadata and not has_fingerprint(subject, vector.metadata[FINGERPRINT]):
            if not settings.any_model:
                name = vector.metadata.get("general.base_model.0.name")
                raise InputError(f"the vector is for another model, {name!r}; --any-model applies it regardless")
            result.summary.append("Warning: the vector was calibrated on another model.")
        elif (
            hint
            and isinstance(subject.model, NativeModel)
            and hint not in (steerable.facts.family, subject.model.family.model_type)
        ):
            result.summary.append(f"Warning: the vector says it is for {hint!r}, and this is {steerable.facts.family}.")
        if vector.derived_at not in (None, vector.hook):
            result.summary.append(f"Warning: the vector was captured at {vector.derived_at} and acts at {vector.hook}.")
    with ExitStack() as stack:
        talk = Conversation(subject, stack)
        prompt = talk.ask(settings.prompt, raw=settings.raw)
    if (count := talk.room_after([prompt], settings.new_tokens)) < settings.new_tokens:
        result.summary.append(f"The model's context leaves room for {count} new tokens.")
    replies = {}
    for name, bound in (("baseline", []), ("steered", vectors)):
        with steerable.steered(*bound):
            (replies[name],) = steerable.generate([prompt], count, talk.stop)
    texts = {name: talk.spell(ids) for name, ids in replies.items()}
    columns = [textwrap.wrap(text.replace("\n", "\\n"), 47) for text in texts.values()]
    result.table = [tuple(texts), *zip_longest(*columns, fillvalue="")]
    result.headline = "; ".join(map(_described, vectors))
    result.details = {"outputs": texts, "token_ids": {"prompt": prompt, **replies}}
    result.metrics = {f"{name}.tokens": len(ids) for name, ids in replies.items()}
    return result


def _described(vector: Vector) -> str:
    later = " and later" if len(vector.directions) > 1 else ""
    return f"{vector.mode} at block {min(vector.directions)}{later}, alpha {vector.alpha:g}"
