from dataclasses import replace

import numpy as np
import pytest

from logitproof.contract import oracles
from logitproof.engines.base import Backend
from logitproof.engines.llamacpp.process import Worker
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph import numpy_ops as numpy_operators
from logitproof.graph import torch_ops
from logitproof.graph.operators import Cache
from logitproof.graph.rope import Rope
from logitproof.results.logits import greedy


@pytest.mark.parametrize(
    "name", ["synthetic_layer_taps", "three_way_oracle_independence", "cache_equivalence", "near_tie_logits"]
)
def test_passes(run_check, name):
    assert run_check(name).verdict == "pass"


def test_layer_taps_fail_when_one_reference_forgets_rope(monkeypatch, assert_broken):
    monkeypatch.setitem(torch_ops.TABLE, Rope, lambda op, call, x: x)
    assert_broken("synthetic_layer_taps", "blk.0.q_rope")


def test_layer_taps_fail_on_a_finite_mask(monkeypatch, assert_broken):
    real = numpy_operators.mask_future
    monkeypatch.setattr(numpy_operators, "mask_future", lambda scores: np.maximum(real(scores), -1e30))
    assert_broken("synthetic_layer_taps", "numpy has -inf at exactly")


def test_three_ways_fail_when_only_llama_cpp_dissents(assert_broken, forget_to_permute):
    forget_to_permute()
    assert_broken("three_way_oracle_independence", "llamacpp against scalar arithmetic: blk.0.q ")


@pytest.mark.slow
def test_cache_fails_when_it_forgets_old_keys(monkeypatch, assert_broken):
    def forgetful(op, call, rows):
        return numpy_operators.cache(op, replace(call, state=None if call.state is None else call.state * 0), rows)

    monkeypatch.setitem(NumpyBackend.table, Cache, forgetful)
    assert_broken("cache_equivalence", "numpy, prefill of 15: blk.0.scores")


@pytest.mark.slow
def test_cache_fails_when_llama_cpp_decodes_at_the_wrong_position(monkeypatch, assert_broken):
    real = Worker.ask

    def restarting(self, name, *numbers, **options):
        if name == "empty_context":
            self.settings = numbers
        if name == "decode" and (start := options["payload"][0, 1]):
            real(self, "empty_context", *self.settings)
            options["payload"][:, 1] -= start
        return real(self, name, *numbers, **options)

    monkeypatch.setattr(Worker, "ask", restarting)
    assert_broken("cache_equivalence", "llamacpp, prefill of 15: blk.0.q_rope")


@pytest.mark.slow
def test_cache_fails_when_a_wrong_start_is_accepted(monkeypatch, assert_broken):
    real = Backend._require_runnable
    monkeypatch.setattr(NumpyBackend, "_require_runnable", lambda self, ids, start: real(self, ids, None))
    assert_broken("cache_equivalence", "numpy refuses to start at 2")


def test_ties_fail_when_the_highest_id_wins(monkeypatch, assert_broken):
    def highest_wins(logits):
        choice, last = greedy(logits[::-1]), len(logits) - 1
        return replace(choice, token=last - choice.token, runner_up=last - choice.runner_up)

    monkeypatch.setattr(oracles, "greedy", highest_wins)
    assert_broken("near_tie_logits", "exact tie in llamacpp: token")


def test_ties_fail_when_logits_are_rounded(monkeypatch, assert_broken):
    monkeypatch.setattr(NumpyBackend, "logits", lambda *rest: Backend.logits(*rest).astype(np.float16))
    assert_broken("near_tie_logits", "near tie, high id ahead in numpy: the margin")
