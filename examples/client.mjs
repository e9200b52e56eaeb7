#!/usr/bin/env node
// Streams the answer to a question from Node, with no packages.
//
//     node examples/client.mjs "What is the capital of France?" [OPTION OF tokend serve...]

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

class Tokend {
  #daemon;
  #unfinished = new Map();
  #sent = 0;
  #failure;

  constructor(options) {
    this.#daemon = spawn("tokend", ["serve", ...options], { stdio: ["pipe", "pipe", "inherit"] });
    this.#daemon.stdin.on("error", () => {}); // the daemon has ended, which "close" reports
    this.#daemon.on("error", (error) => this.#fail(error));
    this.#daemon.on("close", (status) => this.#fail(new Error(`the daemon ended with status ${status}`)));
    createInterface({ input: this.#daemon.stdout }).on("line", (line) => this.#receive(JSON.parse(line)));
  }

  /** Resolves to the command's `done` event. Any number of calls may be under way at once. */
  call(command, onText = () => {}) {
    return new Promise((resolve, reject) => {
      if (this.#failure) return reject(this.#failure);
      const id = ++this.#sent;
      this.#unfinished.set(id, { onText, resolve, reject });
      this.#daemon.stdin.write(JSON.stringify({ ...command, id }) + "\n");
    });
  }

  close() {
    this.#daemon.stdin.end();
  }

  #receive(event) {
    const id = event.id ?? event.line; // a line that the daemon could not read has only its number
    const call = this.#unfinished.get(id);
    if (event.event === "token") {
      call.onText(event.text);
    } else if (event.event === "done") {
      this.#unfinished.delete(id);
      call.resolve(event);
    } else if (event.event === "error") {
      const error = Object.assign(new Error(event.message), { code: event.code });
      this.#unfinished.delete(id);
      if (call) call.reject(error);
      else this.#fail(error);
    }
  }

  #fail(error) {
    this.#failure ??= error;
    for (const call of this.#unfinished.values()) call.reject(this.#failure);
    this.#unfinished.clear();
  }
}

const [question, ...options] = process.argv.slice(2);
const tokend = new Tokend(options);
try {
  const command = { op: "generate", messages: [{ role: "user", content: question }] };
  const done = await tokend.call(command, (text) => process.stdout.write(text));
  console.log();
  if (done.finish !== "eos") console.error(`cut short: ${done.finish}`);
} catch (error) {
  console.error(`failed: ${error.message}`);
  process.exitCode = 1;
} finally {
  tokend.close();
}
