import pytest

from optax_ranger._cli.main import main


@pytest.fixture
def call(capsys):
    """Runs a command, and returns its exit status, standard output and standard error."""

    def command(*arguments):
        code = main(list(map(str, arguments)))
        return code, *capsys.readouterr()

    return command
