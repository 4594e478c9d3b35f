import asyncio

from layerwise.controller.queue import WorkQueue


def run(queue, handle, done):
    async def main():
        worker = asyncio.create_task(queue.run(handle))
        await asyncio.wait_for(done.wait(), 30)
        worker.cancel()

    asyncio.run(main())


def test_a_key_that_changes_while_it_is_handled_is_handled_once_more_and_never_twice_at_once():
    queue, done, steps = WorkQueue(), asyncio.Event(), []

    async def handle(key):
        steps.append("begin")
        for _ in range(3 * (len(steps) == 1)):
            queue.add(key)
            await asyncio.sleep(0.01)
        steps.append("end")
        if len(steps) == 4:
            asyncio.get_running_loop().call_later(0.05, done.set)

    queue.add(("team", "job"))
    run(queue, handle, done)
    assert steps == ["begin", "end", "begin", "end"]


def test_jobs_that_wait_for_plans_or_keep_failing_hold_up_no_other():
    queue, done, failures = WorkQueue(), asyncio.Event(), []

    async def handle(key):
        if key[0] == "planning":
            await queue.aside(done.wait())
        elif len(failures) < 2:
            failures.append(key)
            raise OSError
        else:
            done.set()

    for number in range(100):
        queue.add(("planning", str(number)))
    queue.add(("team", "job"))
    run(queue, handle, done)
    assert failures == [("team", "job")] * 2
