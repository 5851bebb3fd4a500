// The same commands as driver.py: node graphile.cjs URL install|work|fill N BATCH|latency DELAY...
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Logger, makeWorkerUtils, run, runMigrations } = require("graphile-worker");

const [connectionString, command, ...rest] = process.argv.slice(2);
const numbers = rest.map(Number);
const options = { connectionString, logger: new Logger(() => () => {}) };
const monotonic = () => Number(process.hrtime.bigint()) / 1e9;

async function fill(count, batch) {
  const utils = await makeWorkerUtils(options);
  const start = monotonic();
  for (let first = 0; first < count; first += batch) {
    const length = Math.min(batch, count - first);
    const job = (_, i) => ({ identifier: "noop", payload: { n: first + i } });
    await utils.addJobs(Array.from({ length }, job));
  }
  return monotonic() - start;
}

async function enqueueWithDelays(...delays) {
  const utils = await makeWorkerUtils(options);
  const enqueueTimes = [];
  for (const [n, delay] of delays.entries()) {
    await sleep(delay * 1000);
    enqueueTimes.push(monotonic());
    await utils.addJob("noop", { n });
  }
  return enqueueTimes;
}

async function work() {
  // Node cannot map a file, so it writes its timestamps out once a second, and after the last task.
  const file = fs.openSync(process.env.BENCHMARK_TIMESTAMPS, "r+");
  const timestamps = new Float64Array(fs.fstatSync(file).size / 8);
  const save = () => fs.writeSync(file, timestamps, 0, timestamps.byteLength, 0);
  setInterval(save, 1000);
  let runCount = 0;
  const noop = async ({ n }) => {
    timestamps[n] = monotonic();
    if (++runCount >= timestamps.length) save();
  };
  const worker = {
    concurrentJobs: 24,
    maxPoolSize: 25,
    localQueue: { size: 500 },
    completeJobBatchDelay: 0,
    failJobBatchDelay: 0,
  };
  await (await run({ ...options, taskList: { noop }, preset: { worker } })).promise;
}

const install = () => runMigrations(options);

({ install, fill, latency: enqueueWithDelays, work })[command](...numbers).then((result) => {
  process.stdout.write(JSON.stringify(result ?? null) + "\n", () => process.exit(0));
});
