add_subdirectory(gpt)
