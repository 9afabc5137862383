"""The one exception that means "the input is at fault"."""


class TeacherCacheError(Exception):
    """A fault that the user can fix. The message names the cause and the fix, and `tc` prints no traceback."""


class ServerError(TeacherCacheError):
    """One whose cause and fix lie with an --endpoint."""


def gist(error: BaseException) -> str:
    """Another library's error in one line, to quote inside ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
