"""Generates text with transformers, a static cache and a compiled forward, beside eager.

python examples/generate.py --model distilbert/distilgpt2 --prompt "A compiler is"
"""

import argparse
import functools
import operator
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
import transformers
from torch import Tensor


def compile_decoding(model: Any, backend: str) -> None:
    """Each new token goes through the compiled forward. The prompt, which is read once and has
    another length every time, does not."""
    eager = model.forward
    compiled = torch.compile(eager, backend=backend, fullgraph=True, dynamic=False)

    @functools.wraps(eager)  # `generate` reads the signature.
    def forward(*, input_ids: Tensor, **inputs: Any) -> Any:
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids=input_ids, **inputs)

    model.forward = forward


def timed(generate: Callable[[], list[int]]) -> tuple[list[int], float]:
    start = time.perf_counter()
    return generate(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--prompt", default="A compiler is a program that")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--backend", default="mlc", help="of torch.compile")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2, since the first comes from the prompt")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = options.dtype or ("bfloat16" if device == "cuda" else "float32")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    length = prompt.input_ids.shape[1]
    if not length:
        parser.error("the prompt is empty")

    def generate() -> list[int]:
        output = model.generate(
            **prompt,
            min_new_tokens=options.tokens,
            max_new_tokens=options.tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            cache_implementation="static",
            disable_compile=True,  # On a GPU, transformers would compile with Inductor.
        )
        return list(output[0, length:].tolist())

    generate()
    expected, eager_seconds = timed(generate)
    compile_decoding(model, options.backend)
    _, first_seconds = timed(generate)
    tokens, seconds = timed(generate)

    same = sum(1 for _ in takewhile(bool, map(operator.eq, tokens, expected)))
    print(f"{options.prompt}{tokenizer.decode(tokens)}\n")
    print(f"{options.model} in {dtype} on {device}, compiled in {first_seconds - seconds:.1f} s")
    print(f"eager: {len(expected) / eager_seconds:.1f} tokens a second")
    print(f"{options.backend}: {len(tokens) / seconds:.1f} tokens a second")
    print(f"The first {same} of {len(tokens)} tokens equal eager's.")


if __name__ == "__main__":
    main()
