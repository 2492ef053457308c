import json

import pytest

from paxml_moe.launcher.main import main
from tests import tiny


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
  """Runs the launcher in this process. Returns its status, JSON result and output."""
  monkeypatch.chdir(tmp_path)

  def run(*argv, exp=f'{tiny.__file__}:Tiny'):
    result = tmp_path / 'result.json'
    result.unlink(missing_ok=True)
    named = [f'--exp={exp}'] if exp else []
    status = main([*named, f'--json={result}', '--noenable_summary_writer', *argv])
    printed = capsys.readouterr()
    return (
      status,
      json.loads(result.read_text()) if result.exists() else None,
      printed.out + printed.err,
    )

  return run
