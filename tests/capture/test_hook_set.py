import threading
from types import SimpleNamespace

from gradsight._capture.hook_set import HookSet, Listener
from gradsight._core.framework import Framework
from gradsight._core.guard import is_own_code
from gradsight._recording.collector import Collector


def listener():
    return Listener(Collector(ops=False), Framework())


def test_threads_that_come_and_go_are_each_heard_and_leave_nothing_behind():
    hooks, owner, missed = HookSet(), SimpleNamespace(call=list), []

    def install(patches):
        patches.replace(owner, "call", lambda: hooks.listeners)

    def come_and_go():
        for _ in range(300):
            attachment = hooks.attach(own := listener(), install)
            missed.extend([] if own in owner.call() else [own])
            attachment.close()

    threads = [threading.Thread(target=come_and_go) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (missed, hooks.listeners, owner.call) == ([], (), list)


def test_our_work_on_one_thread_does_not_hide_the_users_on_another():
    seen = []
    with HookSet().guard("working"):
        thread = threading.Thread(target=lambda: seen.append(is_own_code()))
        thread.start()
        thread.join()
        seen.append(is_own_code())
    assert [*seen, is_own_code()] == [False, True, False]


def test_the_others_are_back_after_one_listener_was_alone():
    hooks, first, second = HookSet(), listener(), listener()
    attachment = hooks.attach(first, lambda patches: None)
    with hooks.guard("a prompt"), hooks.alone(second, lambda patches: None):
        assert (hooks.listeners, is_own_code()) == ((second,), False)
    assert hooks.listeners == (first,)
    attachment.close()
