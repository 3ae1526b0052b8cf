"""The numbers of torch's CUDA generator, as an elementwise function of an entry's position.

That generator is counter-based: Philox4x32-10 (Salmon et al., 2011) turns a seed, a thread's number
and a counter into four words. Knowing which thread of torch's kernel takes which entry, any kernel
can compute the same draws where it needs them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fstep.core.operations import define

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_THREADS_OF_A_BLOCK = 256


def words(counter: Any, thread: Any, seed: Any) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words from three 64-bit ones. All are held as int64, whose products wrap."""
    a, b, c, d = counter & _WORD, (counter >> 32) & _WORD, thread & _WORD, (thread >> 32) & _WORD
    first_key, second_key = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = ((second >> 32) ^ b ^ first_key) & _WORD, ((first >> 32) ^ d ^ second_key) & _WORD
        b, d = second, first  # The next round takes their low halves.
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    return a, b & _WORD, c, d & _WORD


def values(
    index: Any, seed: Any, offset: Any, skip: Any, threads: Any, *, run: int, is_normal: bool
) -> Any:
    """The draws at some positions: uniform in (0, 1], or standard normal.

    The arguments are int64 tensors, or anything else with the few methods used here.

    Args:
        offset: The generator's, which has since moved on by `skip`.
        threads: How many torch's kernel has.
        run: How many neighbouring entries one of them takes, before it is the next one's turn.
    """
    turn = index // run
    position = offset + skip + turn // threads * run + index % run  # Among its thread's words.
    a, b, c, d = words(position >> 2, turn % threads, seed)
    is_first_pair, is_even = (position & 2) < 1, (position & 1) < 1
    first, second = _uniform(a.where(is_first_pair, c)), _uniform(b.where(is_first_pair, d))
    if not is_normal:
        return first.where(is_even, second)
    angle = second * (2 * math.pi)  # Box and Muller's transform.
    return (first.log() * -2.0).sqrt() * angle.sin().where(is_even, angle.cos())


def _uniform(word: Any) -> Any:
    return word.float() * 2.0**-32 + 2.0**-33


def threads_for(size: int, device: torch.device) -> int:
    """The threads of torch's kernel for so many entries: one for each, up to a full device."""
    properties = torch.cuda.get_device_properties(device)
    blocks = properties.max_threads_per_multi_processor // _THREADS_OF_A_BLOCK
    blocks = min(blocks * properties.multi_processor_count, -(-size // _THREADS_OF_A_BLOCK))
    return blocks * _THREADS_OF_A_BLOCK


def words_used(size: int, threads: int) -> int:
    """How far that kernel moves the generator's offset."""
    return 4 * -(-size // (4 * threads))


def computed(
    seed: Tensor,
    offset: Tensor,
    size: list[int],
    skip: int,
    threads: int,
    run: int,
    is_normal: bool,
) -> Tensor:
    """`values` at each position of a tensor. The seeds may be those of several members."""
    seed, offset = (
        number.view(*number.shape, *[1] * len(size)) if number.ndim else number
        for number in (seed, offset)
    )
    index = torch.arange(math.prod(size), device=seed.device).view(size)
    return values(index, seed, offset, skip, threads, run=run, is_normal=is_normal)


# Inductor and the multi-tensor kernels each compute it inline, from `values`.
draw = define(
    "philox(Tensor seed, Tensor offset, int[] size, int skip, int threads, int run, "
    "bool is_normal) -> Tensor",
    computed,
    lambda seed, offset, size, *_: seed.new_empty(size, dtype=torch.float32),
)
