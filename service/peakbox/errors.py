"""User-facing errors. A message names the cause and the fix; a class has its HTTP status."""

from pydantic import ValidationError


class PeakboxError(Exception):
    status = 500


class BadImage(PeakboxError):
    """The request body or file contains no decodable image."""

    status = 400


class Unauthorized(PeakboxError):
    """The API key is missing or wrong."""

    status = 401


class Forbidden(PeakboxError):
    """A server without an API key received a foreign Host or Origin header."""

    status = 403


class UnknownModel(PeakboxError):
    status = 404


class UploadStalled(PeakboxError):
    status = 408


class RevisionMismatch(PeakboxError):
    """The model is not served in the revision that the request pins."""

    status = 409


class TooLarge(PeakboxError):
    status = 413


class BadParameter(PeakboxError):
    status = 422


class NotInImage(BadParameter):
    """The requested `page` or `roi` does not exist in one image. Others are unaffected."""


class Overloaded(PeakboxError):
    status = 429


class NotReady(PeakboxError):
    """The server is loading, shutting down or unreachable."""

    status = 503


class DeadlinePassed(PeakboxError):
    status = 504


class ModelError(PeakboxError):
    """A model file or checkpoint cannot be used."""


class SetupError(PeakboxError):
    """A dependency, device or other resource is missing from the environment."""


def build_error_from_status(status: int, message: str) -> PeakboxError:
    """Return the exception that corresponds to an HTTP `status`."""
    for error_class in PeakboxError.__subclasses__():
        if error_class.status == status and status != PeakboxError.status:
            return error_class(message)
    return PeakboxError(message)


def format_validation_error(error: ValidationError) -> str:
    """Format the first three issues on one line, omitting the input, which may be an image."""
    issues = error.errors(include_input=False)[:3]
    return "; ".join(
        f"{'.'.join(map(str, issue['loc']))[:80]}: {issue['msg']}".removeprefix(": ")
        for issue in issues
    )
