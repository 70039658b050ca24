"""SmolLM2 with and without proposed tokens, beside llama.cpp with and without its lookup decoding.

Each time is that of a whole greedy answer, prompt included, as the median of three. The two tools may word an answer
differently, so their speeds are in tokens a second. The last line times a batch whose rows finish at different times.
"""

import statistics
import time
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch
import transformers
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks import llama_cpp_peer
from benchmarks.harness import THREADS, print_header, scratch_folders
from tracemark.huggingface import from_pretrained
from tracemark.runtime import Model
from tracemark.runtime.text.decoder import Decoder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {"fp32": None, "int8": "Q8_0"}
"""How llama.cpp quantises for each precision."""
TOKENS, ROUNDS, CAPACITY = 128, 3, 1024
PASSAGE = " ".join(topics["exceptions"].split()[2:150])
TASKS = {
    "editing": f"Correct the spelling in this text, and change nothing else:\n\n{PASSAGE.replace('the ', 'teh ', 2)}",
    "summarising": f"Summarise this text:\n\n{PASSAGE}",
    "writing": "Write a story about a lighthouse keeper.",
}


def by_peer(context, prompt, end, draft=None):
    """Greedy tokens, with any draft verified as llama-cpp-python's own loop does it."""
    context.rewind(0)
    tokens, logits, proposal = list(prompt), context.run(prompt), []
    while True:
        for row, proposed in zip(logits, [*proposal, None], strict=True):
            tokens.append(int(row.argmax()))
            if tokens[-1] == end or len(tokens) == len(prompt) + TOKENS:
                return tokens[len(prompt) :]
            if tokens[-1] != proposed:
                break
        context.rewind(len(tokens) - 1)
        proposal = draft(np.array(tokens, np.intc)).tolist() if draft else []
        logits = context.run([tokens[-1], *proposal], scored=1 + len(proposal))


def take_turns(runners):
    """Each runner's answer, and its median time."""
    answers, times = {}, {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            start = time.perf_counter()
            answers[name] = run()
            times[name].append(time.perf_counter() - start)
    return answers, {name: statistics.median(one) for name, one in times.items()}


def batch_line(model):
    """Eight rows of 8 to 64 tokens, which their stop at `max_length` ends after 64 to 8 more."""
    prompts = [list(range(1000, 1000 + length)) for length in range(8, 72, 8)]
    dropping = partial(model.generate, prompts, max_length=72, eos_token_id=None, prompt_lookup_num_tokens=0)
    keeping = mock.patch.object(Decoder, "takes_rows", lambda *_: False)(dropping)
    _, times = take_turns({"all": keeping, "few": dropping})
    return f"a batch of 8: {times['all']:.2f} s with all its rows, {times['few']:.2f} s when finished rows leave"


def main():
    for precision, folder in scratch_folders(__doc__, KINDS):
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        eager = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        path = llama_cpp_peer.write_gguf(eager, folder / "f32.gguf")
        path = llama_cpp_peer.quantize(path, KINDS[precision]) if KINDS[precision] else path
        from_pretrained(NAME).convert(precision=precision, check=False).save_asset(folder / "m.tmk")
        model, context = Model.open(folder / "m.tmk", threads=THREADS), llama_cpp_peer.Context(path, CAPACITY)
        columns = "Tracemark", "with proposals", "Same answer", "llama.cpp", "with lookup", "Same answer"
        print_header("Precision", "Task", *columns, "Beside its best")
        for task, text in TASKS.items():
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            ours = partial(model.generate, prompt, TOKENS)
            theirs = partial(by_peer, context, prompt, tokenizer.eos_token_id)
            answers, times = take_turns(
                {
                    "ours": partial(ours, prompt_lookup_num_tokens=0),
                    "ours ahead": partial(ours, prompt_lookup_num_tokens=10),
                    "theirs": theirs,
                    "theirs ahead": partial(theirs, LlamaPromptLookupDecoding()),
                }
            )
            speeds = {name: len(answers[name]) / times[name] for name in times}
            cells = (
                f"{speeds[tool]:.0f} | {speeds[ahead]:.0f} | {'yes' if answers[tool] == answers[ahead] else 'no'}"
                for tool, ahead in (("ours", "ours ahead"), ("theirs", "theirs ahead"))
            )
            lead = speeds["ours ahead"] / max(speeds["theirs"], speeds["theirs ahead"])
            print(f"| {precision} | {task} | {' | '.join(cells)} | {lead:.2f}x |", flush=True)
        print(f"\n{precision}, {batch_line(model)}\n")
        context.close()


if __name__ == "__main__":
    main()
