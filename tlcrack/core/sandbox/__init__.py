"""Run a chat template, which is a program, in a child process with bounded time and memory."""
