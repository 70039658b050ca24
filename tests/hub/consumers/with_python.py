"""Does jobs on hub folders with the Python libraries that read them. It runs in their environment, without Tracemark.

It reads a job from each line of its input, as JSON, and prints the answer after a mark.
"""

import json
import sys

import onnxruntime


def session_options(profile):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile or ""
    return options


def sentence_transformers_embed(folder, texts, longest=None, profile=None):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"session_options": session_options(profile)})
    model.max_seq_length = longest or model.max_seq_length
    vectors = model.encode(texts).tolist()
    if profile:
        model[0].auto_model.session.end_profiling()
    return vectors


def optimum_forward(folder, head, inputs, io_binding=False):
    import torch
    from optimum import onnxruntime as optimum

    model = getattr(optimum, f"ORTModelFor{head}").from_pretrained(folder, use_io_binding=io_binding)
    return model(**{name: torch.tensor(one) for name, one in inputs.items()})[0].tolist()


def optimum_generate(folder, head, prompts, profile=None, io_binding=False, **settings):
    from optimum import onnxruntime as optimum
    from transformers import AutoTokenizer

    options = {"session_options": session_options(profile), "use_io_binding": io_binding}
    model = getattr(optimum, f"ORTModelFor{head}").from_pretrained(folder, **options)
    is_causal = not model.config.is_encoder_decoder
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left" if is_causal else "right")
    if isinstance(prompts[0], list):
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    given = tokenizer(prompts, padding=len(prompts) > 1, return_tensors="pt")
    made = model.generate(**given, **settings)[:, given.input_ids.shape[1] * is_causal :]
    for part in getattr(model, "parts", [model]) if profile else ():
        part.session.end_profiling()
    return tokenizer.batch_decode(made, skip_special_tokens=True)


def optimum_transcribe(folder, features, **settings):
    import numpy
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    made = ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(torch.tensor(numpy.load(features)), **settings)
    return AutoProcessor.from_pretrained(folder).batch_decode(made, skip_special_tokens=True)


def genai_generate(folder, prompts, max_new_tokens, profile=None):
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    if profile:
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"enable_profiling": profile}}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)
    if isinstance(prompts[0], list) and isinstance(prompts[0][0], dict):
        prompts = [tokenizer.apply_chat_template(json.dumps(one), add_generation_prompt=True) for one in prompts]
    rows = tokenizer.encode_batch(prompts) if isinstance(prompts[0], str) else prompts
    length = rows.shape()[1] if isinstance(prompts[0], str) else len(rows[0])
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(batch_size=len(prompts), max_length=length + max_new_tokens)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(rows if isinstance(prompts[0], str) else rows[0])
    while not generator.is_done():
        generator.generate_next_token()
    return [tokenizer.decode(generator.get_sequence(row)[length:]) for row in range(len(prompts))]


def answer(job, **arguments):
    try:
        return {"result": globals()[job](**arguments)}
    except Exception as error:
        return {"error": str(error)}


if __name__ == "__main__":
    for line in sys.stdin:
        print(f"\nanswer: {json.dumps(answer(**json.loads(line)))}", flush=True)
