"""Operations on a project. They return typed results and print nothing."""
