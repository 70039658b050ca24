// Does jobs on hub folders with transformers.js, which is found through NODE_PATH.
// It reads a job from each line of its input, as JSON, and prints the answer after a mark.

const fs = require("node:fs");
const readline = require("node:readline");
const { AutoModel, Tensor, env, pipeline } = require("@huggingface/transformers");

env.allowRemoteModels = false;

async function withPipeline(task, { folder, dtype, profile }, use) {
  const session_options = profile ? { enableProfiling: true, profileFilePrefix: profile } : {};
  const pipe = await pipeline(task, folder, { dtype, session_options });
  try {
    return await use(pipe);
  } finally {
    for (const session of profile ? Object.values(pipe.model.sessions) : []) session.endProfiling();
    await pipe.dispose();
  }
}

const JOBS = {
  js_embed: (job) =>
    withPipeline("feature-extraction", job, async (pipe) =>
      (await pipe(job.texts, { pooling: "mean", normalize: true })).tolist(),
    ),

  js_generate: (job) =>
    withPipeline(job.task, job, async (pipe) => {
      const answers = await pipe(job.prompts, { max_new_tokens: job.max_new_tokens, return_full_text: false });
      return answers.flat().map(({ generated_text: made }) => (Array.isArray(made) ? made.at(-1).content : made));
    }),

  js_transcribe: (job) =>
    withPipeline("automatic-speech-recognition", job, async (pipe) => {
      const sound = Float32Array.from(JSON.parse(fs.readFileSync(job.sound)));
      return [(await pipe(sound, { language: job.language, max_new_tokens: job.max_new_tokens })).text];
    }),

  async js_forward({ folder, inputs }) {
    const model = await AutoModel.from_pretrained(folder);
    const tensor = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
    const outputs = await model(Object.fromEntries(Object.entries(inputs).map(([name, rows]) => [name, tensor(rows)])));
    return Object.values(outputs)[0].tolist();
  },
};

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const job = JSON.parse(line);
    const answer = await JOBS[job.job](job).then(
      (result) => ({ result }),
      (error) => ({ error: error.message }),
    );
    console.log(`\nanswer: ${JSON.stringify(answer)}`);
  }
})();
