// Reads {model, shape, pixels} on standard input, and prints onnxruntime-web's probabilities.
const fs = require("fs");
const ort = require("onnxruntime-web");

(async () => {
  const { model, shape, pixels } = JSON.parse(fs.readFileSync(0, "utf8"));
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(model));
  const outputs = await session.run({ image: new ort.Tensor("uint8", Uint8Array.from(pixels), shape) });
  console.log(JSON.stringify(Array.from(outputs.probabilities.data)));
})();
