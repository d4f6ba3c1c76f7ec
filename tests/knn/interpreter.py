"""Serves kNN calls from the Triton kernel in Triton's interpreter, over stdin and stdout.

It needs a process of its own because Triton chooses between interpreter and compiler on import.
"""

import os
import pickle
import sys


def serve():
    os.environ["TRITON_INTERPRET"] = "1"
    import lightning_sac.knn as functions
    from lightning_sac.knn import gpu, search

    search.backend = lambda device_type: gpu
    while sys.stdin.buffer.peek(1):
        name, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(functions, name)(*args, **kwargs)
        except Exception as error:
            result = error if isinstance(error, ValueError) else RuntimeError(repr(error))
        sys.stdout.buffer.write(pickle.dumps(result))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
