from tests.jobs.fixtures import _in_a_folder_with_data, start, start_two  # noqa: F401
