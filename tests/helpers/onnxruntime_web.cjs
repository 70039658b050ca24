// Runs the ONNX file that is its argument. The inputs and the outputs are JSON lists of [dtype, shape, base64].
const fs = require("node:fs");
const { basename } = require("node:path");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, bool: Uint8Array };

function decode([dtype, shape, data]) {
  return new ort.Tensor(dtype, new ARRAYS[dtype](new Uint8Array(Buffer.from(data, "base64")).buffer), shape);
}

function encode({ type, dims, data }) {
  return [type, dims, Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64")];
}

async function main(path) {
  ort.env.wasm.numThreads = 1;
  const inputs = JSON.parse(fs.readFileSync(0, "utf8")).map(decode);
  const weights = [`${path}.data`].filter(fs.existsSync);
  const externalData = weights.map((file) => ({ path: basename(file), data: fs.readFileSync(file) }));
  const session = await ort.InferenceSession.create(fs.readFileSync(path), { externalData, logSeverityLevel: 4 });
  const results = await session.run(Object.fromEntries(session.inputNames.map((name, at) => [name, inputs[at]])));
  process.stdout.write(JSON.stringify(session.outputNames.map((name) => encode(results[name]))));
}

main(process.argv[2]).catch((error) => {
  console.error(String(error));
  process.exitCode = 1;
});
