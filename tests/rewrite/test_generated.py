"""Generated programs keep their values and derivatives. The true layers among them are found, and no near miss is."""

import dataclasses

import pytest
from rewrite import layer_programs, loop_programs
from rewrite.checks import FLAVOURS
from rewrite.loop_programs import Choices


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", seeds(6, 150))
def test_cells(seed):
    loop_programs.program(Choices.drawn(seed)).check()


@pytest.mark.sampled(12)
@pytest.mark.parametrize("miss", loop_programs.MISSES)
@pytest.mark.parametrize("seed", seeds(1, 3))
def test_near_misses_of_cells(seed, miss):
    loop_programs.program(Choices.drawn(seed, miss)).check()


@pytest.mark.parametrize("kind", ["gru", pytest.param("lstm", marks=pytest.mark.slow)])
def test_a_held_state_is_a_mask_if_only_the_carried_one_is_read(kind):
    program = loop_programs.program(Choices(kind, "held state", reset="before", shown=("old h", "carried h")))
    dataclasses.replace(program, counts={kind: 1}).check()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", seeds(10, 150))
def test_dense_layers(seed):
    layer_programs.dense(seed).check()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("miss", layer_programs.OTHER_ACTIVATIONS)
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_near_misses_of_activations(seed, miss):
    layer_programs.dense(seed, miss).check()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", seeds(12, 150))
def test_batch_norms(seed):
    layer_programs.batch_norm(seed).check()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("miss", layer_programs.NORM_MISSES)
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_near_misses_of_batch_norms(seed, miss):
    layer_programs.batch_norm(seed, miss).check()


GENERATORS = {
    "cells": lambda seed, flavour: loop_programs.program(Choices.drawn(seed), flavour),
    "dense layers": lambda seed, flavour: layer_programs.dense(seed, None, flavour),
    "batch norms": lambda seed, flavour: layer_programs.batch_norm(seed, None, flavour),
    "convolutions": layer_programs.convolutions,
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("seed", seeds(1, 12))
def test_data_that_is_not_noise(seed, generator, flavour):
    GENERATORS[generator](seed + 12 * list(FLAVOURS).index(flavour) + len(flavour), FLAVOURS[flavour]).check()
