def claims(target):
    return False


def tap(value, name):
    pass
