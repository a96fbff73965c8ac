"""The program's entry point, which installs its signal handlers before any slow import."""

import signal
import sys
from types import FrameType

from nilmbench.core.errors import NilmbenchError, check_platform


def main() -> None:
    """Run the command line. Ctrl-C and SIGTERM end it with exit code 130 and no traceback."""
    is_interrupted = False

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, raise_interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, raise_interrupt)
    try:
        check_platform()
        from nilmbench import cli

        cli.main()
    except NilmbenchError as error:
        sys.exit(f"Error: {error}")
    except Exception, KeyboardInterrupt:
        if not is_interrupted:  # an extension module turns an interrupt during its import into ImportError
            raise
        sys.exit(130)


if __name__ == "__main__":
    main()
