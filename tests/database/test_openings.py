from dbguard._database.openings import Opening


def test_a_connection_that_its_waiter_takes_at_once_is_not_closed_as_unwanted(monkeypatch):
    opening = Opening(0.0, last=False)
    monkeypatch.setattr(type(opening.over), "set", lambda _: opening.outcome.__setitem__(0, None))
    assert opening.end(object())
    assert not opening.end("again")
