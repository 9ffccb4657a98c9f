"""The runner: the process on the head that supervises one run, whatever its engine. It needs only Ray.

The runner owns the run folder, waits in the queue, starts the engine, and retries after a failure.
"""
