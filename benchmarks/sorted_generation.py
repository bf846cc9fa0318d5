"""Sets what "sort" promises a generation beside a real run on the sorted inputs, and prints a Markdown table.

    python -m benchmarks.sorted_generation [--rounds 3]

The real FLOPs and waste are those of a second profile, on the sorted inputs. The real gain is the median over bare
runs, unsorted and sorted by turns. It downloads distilgpt2 and t5-small, and takes about two minutes on one core.
"""

import argparse
import random
import statistics
import time

import transformers

import jupyter_rnnprof as rp
from benchmarks.model_inputs import SENTENCES

ROWS, BATCHES, FULL_STOP = 4, 4, 13
# The class, the words before each input, how many sentences one may have, and the settings.
JOBS = {
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        "",
        (1, 1, 2, 6),
        {"max_new_tokens": 12, "eos_token_id": FULL_STOP},
    ),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        "translate English to German: ",
        (1, 1, 1, 3),
        {"max_new_tokens": 60},
    ),
}


def row(name: str, rounds: int) -> str:
    kind, prefix, sizes, settings = JOBS[name]
    model = getattr(transformers, kind).from_pretrained(name).eval()
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chance = random.Random(0)
    texts = [prefix + " ".join(chance.sample(SENTENCES, chance.choice(sizes))) for _ in range(ROWS * BATCHES - 1)]
    in_order = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))

    def generate(inputs: list[str]) -> float:
        began = time.perf_counter()
        for start in range(0, len(inputs), ROWS):
            batch = tokenizer(inputs[start : start + ROWS], return_tensors="pt", padding=True)
            model.generate(**batch, pad_token_id=tokenizer.pad_token_id, **settings)
        return time.perf_counter() - began

    with rp.profile() as before:
        generate(texts)
    with rp.profile() as after:
        generate(in_order)
    (option,) = [each for each in before.verdict().options if each.name == "sort"]
    gain, (low, high) = statistics.median(generate(texts) / generate(in_order) for _ in range(rounds)), option.interval
    return (
        f"| {name.partition('/')[2]} | {option.flop_ceiling:.3f}× | {before.forward.macs / after.forward.macs:.3f}× "
        f"| {option.waste:.1%} | {after.forward.waste:.1%} | {option.gain:.2f}× ({low:.2f}–{high:.2f}) | {gain:.2f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Model | Fewer FLOPs, promised | Real | Waste left, promised | Real | Faster, promised | Real |")
    print("|---" * 7 + "|")
    for name in JOBS:
        print(row(name, rounds), flush=True)


if __name__ == "__main__":
    main()
