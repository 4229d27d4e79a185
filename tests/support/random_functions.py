"""Seeded random score and mask functions, as source text that runs on tensors of any shape."""

import random

import torch
from torch.nn import functional

# Smooth or piecewise smooth, and safe for any argument.
REAL_FORMS = """
    ({r}+{r}) ({r}-{r}) ({r}*{r}.tanh()) ({r}/({r}.square()+1)) ({r}*{c}) ({c}-{r}) (-{r})
    {r}.tanh() {r}.sigmoid() {r}.sin() {r}.cos() {r}.erf() {r}.atan() {r}.tanh().exp()
    {r}.sin().exp2() {r}.cos().expm1() ({r}.square()+1).log() ({r}.square()+2).log2()
    {r}.square().log1p() ({r}.square()+1).sqrt() ({r}.square()+1).rsqrt() {r}.sin()**3
    ({r}.sigmoid()+1)**{r}.cos() torch.atan2({r},{r}.square()+1) torch.where({b},{r},{r})
    F.gelu({r}) F.silu({r}) F.softplus({r}) {r}.abs() {r}.relu() {r}.clamp(-0.7,0.9)
    torch.maximum({r},{r}+0.1) torch.minimum({r}-0.1,{r}) ({r}*{b}) ({r}+({n}%7).to(s.dtype)/8)
    table[h,{n}%11-5] vector[{n}.clamp(-9,8)] dense[b,h,i,j] by_row[i] by_key[h,j] lone
"""
# Exact, so they may overflow, and pass from 32-bit lanes to 64-bit ones and back.
INTEGER_FORMS = """
    ({n}+{n}) ({n}-{n}) ({n}*{n}) ({n}*{k}) ({n}+{k}) ({k}-{n}) (-{n}) {n}.abs() (~{n})
    ({n}//{d}) ({n}%{d}) ({n}//({n}%5+1)) ({n}%(-1-{n}%9)) torch.fmod({n}%999-500,{d})
    torch.div({n}%999-500,{d},rounding_mode='trunc') ({n}&{n}) ({n}|{k}) ({n}^{n}) ({n}&{k})
    ({n}<<({n}%40)) ({n}>>({n}%70)) ({n}<<3) ({n}>>2) torch.minimum({n},{n}) {n}.clamp(min={k})
    torch.where({b},{n},{n}) {b}.long() {n}.int().long() {n}.to(torch.uint8).long()
    ({n}.to(torch.int16)*9).long() ({n}%1000/8).floor().long() ids[{n}%13-6] stamps[j] stamps[i]
"""
BOOLEAN_FORMS = """
    ({n}<{n}) ({n}>={n}) ({n}=={n}) ({n}%3!=1) ({n}>{k}) ({b}&{b}) ({b}|{b}) ({b}^{b}) (~{b})
    flags[{n}%5] torch.where({b},{b},{b}) (i>=j-9) ((i-j).abs()<40)
"""
LEAVES = {
    "r": ["s", "s", "table[h,j%6]"],
    "n": ["i", "j", "(i-j)", "(2*j-(i+h)*2)", "h", "b"],
    "b": ["(i<j)"],
}
FORMS = {"r": REAL_FORMS.split(), "n": INTEGER_FORMS.split(), "b": BOOLEAN_FORMS.split()}
LEARNED = ("table", "vector", "dense", "by_row", "by_key", "lone")


def captures(batch, heads, rows, keys, dtype):
    """What the functions capture, by name."""
    shapes = (heads, 6), (9,), (batch, heads, rows, keys), (rows,), (keys, heads), ()
    learned = {
        name: torch.randn(shape).to(dtype) for name, shape in zip(LEARNED, shapes, strict=True)
    }
    learned["by_key"] = learned["by_key"].T
    return learned | {
        "ids": torch.randint(-50, 50, (7,)),
        "stamps": torch.randint(2**40, (max(rows, keys),)),
        "flags": torch.tensor([True, False, True, True, False]),
    }


def expression(kind, rng, depth):
    if depth == 0:
        return rng.choice(LEAVES[kind])
    numbers = {
        "c": lambda: f"{rng.uniform(-2, 2):.2f}",
        "k": lambda: str(
            rng.choice([0, 1, -1, 5, -37, 255, 2**22, 2**31 - 1, -(2**31), 2**53 + 1])
        ),
        "d": lambda: str(rng.choice([1, 2, 3, 16, 48, -1, -4, -7, 2**31 + 1])),
    }
    first, *holes = rng.choice(FORMS[kind]).split("{")
    filled = [
        f"({numbers[hole[0]]()})"
        if hole[0] in numbers
        else f"({expression(hole[0], rng, rng.randrange(depth))})"
        for hole in holes
    ]
    return first + "".join(value + hole[2:] for value, hole in zip(filled, holes, strict=True))


def sources(seed):
    """Of a score function and of a mask function."""
    rng = random.Random(seed)
    terms = "+".join(expression("r", rng, 4) for _ in range(2))
    score = f"lambda s,b,h,i,j: s/2+{terms}+({expression('n', rng, 5)})%4"
    return score, f"lambda b,h,i,j: {expression('b', rng, 5)}|(j%50==i%50)"


def function(source, captured):
    return eval(source, {"torch": torch, "F": functional, **captured})
