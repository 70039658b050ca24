"""whisper-tiny beside CTranslate2: the time of 30 seconds of sound and 48 tokens, and the share of wrong words.

It needs `ctranslate2`, and for the accuracy the program `flite`, which speaks the sentences that are scored. The limit
is the time of one large product that does the encoder's arithmetic, and of one that reads what a step does, 48 times.
"""

import re
import subprocess
import time
import timeit
import wave
from functools import partial
from pydoc_data.topics import topics

import ctranslate2
import numpy as np
import torch
import transformers

from benchmarks.harness import THREADS, print_header, scratch_folders, seconds
from tracemark import Converter
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model

NAME = "openai/whisper-tiny"
KINDS = {"fp32": "float32", "int8-dynamic": "int8"}
"""CTranslate2's name for each precision."""
TOKENS, ROUNDS, SENTENCES, RATE = 48, 11, 24, 16_000
SIDE = 1024
TASK = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def sentences():
    """Those of Python's language reference that are plain words."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{80,160}\.", text)))[:SENTENCES]


def spoken(text, folder):
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", folder / "clip.wav"], check=True)
    with wave.open(str(folder / "clip.wav")) as file:
        assert file.getframerate() == RATE
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15


def wrong_words(heard, said):
    """The fewest words to add, drop or replace, as a share of those that were said."""
    heard, said = (re.findall(r"[a-z]+", " ".join(texts).lower()) for texts in (heard, said))
    costs = list(range(len(said) + 1))
    for place, word in enumerate(heard, 1):
        above, costs = costs, [place]
        for index, wanted in enumerate(said):
            costs.append(min(above[index] + (word != wanted), above[index + 1] + 1, costs[-1] + 1))
    return costs[-1] / len(said)


def decode(model, prompt):
    tokens = np.array([prompt])
    for _ in range(TOKENS):
        tokens = model["decode"].run(tokens)["logits"].argmax(-1)[:, None]


def by_peer(peer, features, prompt, **options):
    sound = ctranslate2.StorageView.from_array(features)
    return peer.generate(sound, [prompt], beam_size=1, **options)[0].sequences_ids[0]


def work(config):
    """The encoder's operations, with the projections for the decoder, and the bytes that a step reads in float32."""
    width, length = config.d_model, config.max_source_positions
    layer = length * width * (4 * width + 2 * config.encoder_ffn_dim + 2 * length)
    convolutions = 3 * length * width * (2 * config.num_mel_bins + width)
    operations = 2 * (config.encoder_layers * layer + convolutions + config.decoder_layers * 2 * length * width**2)
    step = config.vocab_size + config.decoder_layers * (6 * width + 2 * config.decoder_ffn_dim + 2 * length)
    return operations, 4 * width * step


def limit(config, folder):
    """The two stages as single products, which is the least time that ONNX Runtime's kernels could take."""
    operations, read = work(config)
    stages = []
    for rows, outputs, calls in ((operations // (2 * SIDE**2), SIDE, 1), (1, read // (4 * SIDE), TOKENS)):
        layer, x = torch.nn.Linear(SIDE, outputs, bias=False), torch.randn(rows, SIDE)
        Converter().add_pytorch_module(layer, (x,)).convert(check=False).save_asset(path := folder / f"{rows}.tmk")
        stages.append(partial(timeit.timeit, partial(Model.open(path, threads=THREADS).run, x), number=calls))
    return stages


def print_speeds(pairs, processor, prompt, folder):
    """All take turns, and each stage gets its median. No one stops early, so the sound does not matter."""
    features, runners = np.random.default_rng(0).normal(size=(1, 80, 3000)).astype(np.float32), {}
    for precision, (model, peer) in pairs.items():
        # The peer gives half of max_length to new tokens.
        options = {"max_length": 2 * TOKENS, "suppress_tokens": [processor.tokenizer.eos_token_id]}
        assert abs(len(by_peer(peer, features, prompt, **options)) - TOKENS) <= len(prompt)
        runners[precision] = partial(model["encode"].run, features), partial(decode, model, prompt)
        runners[KINDS[precision]] = (partial(by_peer, peer, features, prompt, **options),)
    runners["limit"] = limit(transformers.AutoConfig.from_pretrained(NAME), folder)
    rounds = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, stages in runners.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            rounds[name].append([seconds(stage) for stage in stages])
    print_header("Run", "Encoding, ms", f"{TOKENS} tokens, ms", "CTranslate2 in all, ms", "Speed-up")
    for name, kind in (KINDS | {"limit": KINDS["fp32"]}).items():
        ours, (theirs,) = (1000 * np.median(rounds[one], axis=0) for one in (name, kind))
        print(f"| {name} | {ours[0]:.0f} | {ours[1]:.0f} | {theirs:.0f} | {theirs / ours.sum():.2f}x |")


def print_accuracy(pairs, processor, prompt, folder):
    clips = [spoken(text, folder) for text in sentences()]
    features = processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="np").input_features[:, None]
    print_header("Precision", "Wrong words", "CTranslate2's")
    for precision, (model, peer) in pairs.items():
        ours = [model.generate(clip, language="en") for clip in clips]
        theirs = [processor.decode(by_peer(peer, one, prompt), skip_special_tokens=True) for one in features]
        print(f"| {precision} | {wrong_words(ours, sentences()):.1%} | {wrong_words(theirs, sentences()):.1%} |")


def main():
    tables = {"speed": print_speeds, "accuracy": print_accuracy}
    for table, folder in scratch_folders(__doc__, tables):
        processor, converter, pairs = transformers.AutoProcessor.from_pretrained(NAME), from_pretrained(NAME), {}
        ctranslate2.converters.TransformersConverter(NAME).convert(str(folder / "peer"))
        for precision, kind in KINDS.items():
            converter.convert(precision=precision, check=False).save_asset(path := folder / f"{precision}.tmk")
            peer = ctranslate2.models.Whisper(str(folder / "peer"), compute_type=kind, intra_threads=THREADS)
            pairs[precision] = Model.open(path, threads=THREADS), peer
        tables[table](pairs, processor, processor.tokenizer.convert_tokens_to_ids(TASK), folder)


if __name__ == "__main__":
    main()
