"""The launcher, for use in a checkout. Once installed it is `paxml-moe`."""

from paxml_moe.launcher.main import run_and_exit

if __name__ == '__main__':
  run_and_exit()
