from registry.integrity.checks import Check


def test_a_count_of_one_uses_the_singular():
    amounts = [Check("Claims", "verdicts recomputed", count).amount for count in (0, 1, 1200)]
    assert amounts == ["0 verdicts recomputed", "1 verdict recomputed", "1,200 verdicts recomputed"]
