from layerwise.controller.policies.gang import patience

OLD, YOUNG = ("2030-01-01T00:00:00Z", "z"), ("2030-01-02T00:00:00Z", "a")


def test_the_younger_job_lets_go_first_and_returns_while_the_older_is_away():
    older, younger, alone = patience(OLD, [OLD, YOUNG]), patience(YOUNG, [OLD, YOUNG]), patience(OLD, [OLD])
    assert younger.hold < older.hold < alone.hold
    assert younger.pause < older.pause
