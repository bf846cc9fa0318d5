"""The text and audio that the jobs of benchmarks/model_jobs.py run on. None of it is downloaded."""

import numpy as np

import jupyter_rnnprof as rp

RATE = 16_000  # Samples a second.

SENTENCES = (
    "The soup was cold.",
    "We waited forty minutes for a table, and then the waiter forgot our order twice.",
    "I would go back tomorrow.",
    "Although the hotel is a long walk from the station, the rooms are quiet and the staff could not have been kinder.",
    "Do not buy this kettle.",
    "My daughter has read the book three times since her birthday.",
    "The battery lasts about a day.",
    "It rained all week, so we stayed inside and played cards.",
    "Wonderful!",
    "The second half of the film drags, and the ending explains things that nobody had asked about.",
    "Delivery was quick, but the box arrived open.",
    "Nobody answered the phone.",
    "After two years of daily use the zip still works, the seams have held, and the colour has hardly faded, which is "
    "more than I can say for bags that cost three times as much.",
    "The instructions are printed too small to read.",
    "She plays the piano beautifully.",
    "Our train was cancelled, and the next one was too full to board.",
    "Good value for the price.",
    "The museum is free on Sundays, but you should arrive early if you want to see the maps.",
    "I asked for a refund.",
    "The new bridge has halved my journey to work.",
    "They fixed the leak in under an hour and cleaned up afterwards.",
    "Too loud, too dark and too expensive.",
    "If you only have one afternoon in the town, skip the castle and follow the river to the old mill.",
    "The garden looks lovely in May.",
)
PROMPTS = (
    "The weather today is",
    "When the train finally reached the station, the passengers",
    "My favourite food is",
    "Scientists at the university announced on Monday that they had found a new way to",
    "She opened the door and",
    "In the beginning",
    "The best thing about living in a small town is that",
    "He said",
)
PHRASES = ("good morning.", "thanks.", "please sit down.", "not today.", "come in.", "see you later.")


def paragraphs(sizes: tuple[int, ...]) -> list[str]:
    """For each size, a text of that many sentences."""
    return [" ".join(SENTENCES[2 * start :][:size]) for start, size in enumerate(sizes)]


def sentence_lengths(rows: int) -> list[int]:
    """Numbers of words, drawn as they occur in the UD English EWT treebank."""
    lengths = rp.read_lengths("ud-ewt")
    return np.random.default_rng(0).choice(lengths.values, rows, p=lengths.counts / lengths.counts.sum()).tolist()


def clip(seconds: float) -> np.ndarray:
    """Sound that is shaped like speech: syllables of a gliding pitch and its harmonics, over a little noise."""
    time = np.arange(round(seconds * RATE)) / RATE
    noise = np.random.default_rng(len(time))
    phase = 2 * np.pi * np.cumsum(noise.uniform(100, 200) + 30 * np.sin(2 * np.pi * 0.7 * time)) / RATE
    voice = sum(noise.uniform() / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 20))
    syllables = np.sin(2 * np.pi * noise.uniform(1.5, 2.5) * time) ** 2
    return (0.2 * syllables * voice + 0.005 * noise.standard_normal(len(time))).astype("float32")
