"""`python -m paxml_moe` is the launcher."""

from paxml_moe.launcher.main import run_and_exit

if __name__ == '__main__':
  run_and_exit()
