"""`capsjax` in a process that sends itself a signal: victim SIGNAL FUNCTION CALL ARGUMENTS..."""

import itertools
import os
import pkgutil
import signal
import sys

from capsjax.cli import main

if __name__ == "__main__":
    name, function, call, *arguments = sys.argv[1:]
    home, _, attribute = function.rpartition(".")
    owner, calls = pkgutil.resolve_name(home), itertools.count(1)
    real = getattr(owner, attribute)

    def hooked(*positional, **keywords):
        if next(calls) == int(call):
            os.kill(os.getpid(), signal.Signals[name])
        return real(*positional, **keywords)

    setattr(owner, attribute, hooked)
    main(arguments)
