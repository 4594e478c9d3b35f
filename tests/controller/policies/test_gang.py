from layerwise.controller.policies.gang import patience

OLD, YOUNG = ("2030-01-01T00:00:00Z", "z"), ("2030-01-02T00:00:00Z", "a")


def test_the_younger_job_lets_go_first_and_returns_while_the_older_is_away():
    older, younger, alone = patience(OLD, [OLD, YOUNG]), patience(YOUNG, [OLD, YOUNG]), patience(OLD, [OLD])
    assert younger.hold < older.hold < alone.hold
    assert younger.pause < older.pause


def test_a_job_that_holds_only_its_chief_leaves_its_pending_pods_to_the_autoscaler_for_longer():
    assert patience(YOUNG, [OLD, YOUNG], holds_little=True) == (10, 1)
