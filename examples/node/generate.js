// Streams one answer from Tandem. All that it knows of the server is the proto file.
//   npm install && node generate.js "Why is the sky blue?"
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/inference.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { keepCase: true, enums: String, defaults: true });
const { Inference } = grpc.loadPackageDefinition(definition).tandem.v1;

const client = new Inference(process.env.TANDEM_SERVER ?? "127.0.0.1:50051", grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (process.env.TANDEM_API_KEY) metadata.set("authorization", `Bearer ${process.env.TANDEM_API_KEY}`);

const request = {
  messages: [{ role: "user", content: process.argv[2] ?? "Why is the sky blue?" }],
  max_tokens: 64,
  temperature: 0,
  processors: [{ name: "no_repeat_ngram", params_json: JSON.stringify({ size: 4 }) }],
};

// A model's text must not reach the terminal as control characters.
const printable = (text) => text.replace(/(?![\n\t])\p{Cc}/gu, "\ufffd");

try {
  for await (const { choices, usage } of client.GenerateStream(request, metadata)) {
    for (const choice of choices) process.stdout.write(printable(choice.text));
    if (usage) console.error(`\n[${usage.completion_tokens} tokens, ${usage.accepted_tokens} of them proposed]`);
  }
} catch (error) {
  console.error(printable(`${grpc.status[error.code]}: ${error.details}`));
  process.exitCode = 1;
} finally {
  client.close();
}
