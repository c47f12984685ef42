// Calls Tensorwire from Node: an op, an upload, a search, an error, an op through Run, and a pipeline.
//
//   npm install
//   TENSORWIRE_TOKEN=... node main.js 127.0.0.1:50051

import { Readable } from "node:stream";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [ROWS, FEATURES] = [20_000, 64]; // 5 MB of float32: more than one message may hold.
const CHUNK_BYTES = 1 << 20;

const definition = protoLoader.loadSync(
  ["tensorwire/v1/compute.proto", "tensorwire/v1/store.proto"],
  { includeDirs: [fileURLToPath(new URL("../../../protos", import.meta.url))], longs: Number },
);
const { ComputeService, StoreService } = grpc.loadPackageDefinition(definition).tensorwire.v1;

const address = process.argv[2];
if (!address) throw new Error("usage: node main.js HOST:PORT");
// The token must not cross a network in the clear.
const onThisMachine = /^(unix:.*|(localhost|127\.0\.0\.1|\[::1\]):\d+)$/.test(address);
const security = onThisMachine ? grpc.credentials.createInsecure() : grpc.credentials.createSsl();
const compute = new ComputeService(address, security);
const store = new StoreService(address, security);

const metadata = new grpc.Metadata();
metadata.set("authorization", `Bearer ${process.env.TENSORWIRE_TOKEN ?? ""}`);
const options = { deadline: Date.now() + 120_000 };

// Typed arrays have the machine's byte order, which on x86 and Arm is the wire's.
const bytes = (values) => Buffer.from(values.buffer, values.byteOffset, values.byteLength);
const float32 = (shape, elements) => ({ tensor: { dtype: "DATA_TYPE_FLOAT32", shape, ...elements } });
const vector = (values) => float32([values.length], { data: bytes(Float32Array.from(values)) });

/** Starts a call that has one reply, and gives a promise of it. */
const reply = (start) =>
  new Promise((resolve, reject) => start((error, value) => (error ? reject(error) : resolve(value))));
const call = (op, request) => reply((done) => compute[op](request, metadata, options, done));

/** The messages of a stream: its header, and then the bytes of stream 1. */
function* messages(header, values) {
  yield header;
  const data = bytes(values);
  for (let at = 0; at < data.length; at += CHUNK_BYTES) {
    yield { chunk: { streamId: 1, data: data.subarray(at, at + CHUNK_BYTES) } };
  }
}

function put(name, values, shape) {
  const header = { name, tensor: float32(shape, { streamId: 1 }) };
  const upload = Readable.from(messages({ header }, values));
  return reply((done) => upload.pipe(store.put(metadata, options, done)));
}

/** Runs an op through Run, with `values` as stream 1. Each tensor comes back with its `data`. */
async function run(op, request, values) {
  const stream = compute.run(metadata, options);
  Readable.from(messages({ [op]: request }, values)).pipe(stream);
  let response;
  const chunks = [];
  for await (const message of stream) {
    if (message.chunk) chunks.push(message.chunk);
    else response = message[op];
  }
  for (const tensor of Object.values(response).filter((each) => each.streamId)) {
    const own = chunks.filter((chunk) => chunk.streamId === tensor.streamId);
    tensor.data = Buffer.concat(own.map((chunk) => chunk.data));
  }
  return response;
}

const { similarity } = await call("cosSim", { x: vector([3, 4]), y: vector([4, 3]) });
console.log(`similarity ${similarity.data.readFloatLE(0).toFixed(4)}`);

const corpus = new Float32Array(ROWS * FEATURES).map((_, i) => ((i * i) % 1_000_003) / 1_000_003);
const { stored } = await put("corpus", corpus, [ROWS, FEATURES]);
console.log(`stored ${stored.shape.join(" x ")}`);

const search = { queries: vector(corpus.subarray(-FEATURES)), corpus: { stored: "corpus" }, k: 3 };
const { distances, indices } = await call("knn", search);
for (let i = 0; i < indices.shape[0]; i++) {
  const distance = distances.data.readFloatLE(4 * i);
  console.log(`row ${indices.data.readBigInt64LE(8 * i)} at ${distance.toFixed(4)}`);
}

await call("knn", { ...search, corpus: { stored: "missing" } }).catch((error) => {
  console.log(`status ${error.code}, reason ${error.metadata.get("tensorwire-reason")}`);
});

// 5 MB go up, and 5 MB come back.
const x = float32([ROWS, FEATURES], { streamId: 1 });
const { result } = await run("transpose", { x }, corpus);
const endOfFirstRow = result.data.readFloatLE(4 * (ROWS - 1));
const last = result.data.readFloatLE(4 * (ROWS * FEATURES - 1));
console.log(
  `transposed ${result.shape.join(" x ")}, last column ${endOfFirstRow.toFixed(4)} to ${last.toFixed(4)}`,
);

// A pipeline stores the mean of the query's neighbours, and only their greatest distance comes back.
const output = (step, name) => ({ output: { step, name } });
const { results } = await call("pipeline", {
  steps: [
    { op: { knn: search } },
    { op: { take: { x: { stored: "corpus" }, indices: output(0, "indices") } } },
    { op: { reduce: { x: output(1, "result"), how: "REDUCTION_MEAN", axis: 0 } } },
    { put: { name: "centre", tensor: output(2, "result") } },
    { op: { reduce: { x: output(0, "distances"), how: "REDUCTION_MAX" } } },
  ],
  wanted: [{ step: 3 }, { step: 4, name: "result" }],
});
const reach = results[1].tensor.data.readFloatLE(0);
console.log(`stored ${results[0].stored.name}, of rows within ${reach.toFixed(4)}`);

compute.close();
store.close();
