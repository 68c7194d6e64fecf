"""One adapter a framework. These are the only modules that import a framework or know its name.

Read `registry` first, which loads an adapter once the user has imported its framework. Then read
any one of `torch`, `tensorflow` and `keras`. `vocabulary` turns the frameworks' class names into
facts, `stored_facts` reads a run's facts back, and `launchers` finds a process's rank.
"""
