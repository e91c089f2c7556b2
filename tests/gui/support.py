LONG = {"training.max_steps": 100_000, "evaluation.samples": 0}


def wait_for_steps(qtbot, window, steps):
    qtbot.waitUntil(lambda: window.trainer.history.step >= steps or not window.trainer.task, timeout=120_000)
    assert window.trainer.task, window.trainer.failure


def trigger(menu, *texts):
    action = find_action(menu, texts[0])
    assert action.isEnabled()
    trigger(action.menu(), *texts[1:]) if texts[1:] else action.trigger()


def find_action(menu, text):
    [action] = [action for action in menu.actions() if action.text().startswith(text)]
    return action
