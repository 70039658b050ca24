"""The usual way to serve an embedder, which `benchmarks.serving` measures: FastAPI around an ONNX Runtime session.

python -m benchmarks.serving_peer GRAPH TOKENIZER THREADS
"""

import base64
import socket
import sys

import numpy as np
import onnxruntime as ort
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from tokenizers import Tokenizer

LONGEST = 256


class Request(BaseModel):
    model: str
    input: str
    encoding_format: str


def create_app(graph, tokenizer_file, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session, tokenizer, app = ort.InferenceSession(graph, options), Tokenizer.from_file(tokenizer_file), FastAPI()
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    @app.post("/v1/embeddings")
    def embed(request: Request):
        ids = np.array([tokenizer.encode(request.input).ids], np.int64)
        (vectors,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        data = [{"object": "embedding", "index": 0, "embedding": base64.b64encode(vectors[0].tobytes()).decode()}]
        return {"object": "list", "model": request.model, "data": data}

    return app


if __name__ == "__main__":
    app, listener = create_app(*sys.argv[1:]), socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])
