"""An app that only a Dockerfile names."""

import pytest

import rollout
from rollout import UsageError
from rollout_host.loading import app_in
from tests.host.test_forms import folder_with, nothing

FILES = {
    "api/web.py": "",
    "api/__main__.py": "import uvicorn\nuvicorn.run('api.web:served', port=1)",
    "web.py": "",
    "app.py": "",
    "go.py": "if __name__ == '__main__':\n  my_app = make('hard')\n  my_app.run(port=1)",
    "api/go.py": "served = 1\ndef main():\n  uvicorn.run(served)",
    "start.sh": "#!/bin/sh\nset -e\necho it's up\ncd api\nexec uvicorn \\\n web:served\n",
}
AT_ROOT = ("api.web", "served", ".", ".")
IN_API = ("web", "served", "api", "api")


def found(tmp_path, text, name="Dockerfile"):
    app = app_in(folder_with(tmp_path, FILES | {name: text}), "it")
    places = (str(each.relative_to(tmp_path)) for each in (app.root, app.directory))
    return app.module, app.names[0], *places


@pytest.mark.parametrize(
    ("ending", "right"),
    [
        ('CMD ["uvicorn", "api.web:served", "--host", "0.0.0.0"]', AT_ROOT),
        ("CMD python3 -m uvicorn --port ${PORT:-80} api.web:served --factory", AT_ROOT),
        ("CMD uv run hypercorn -b localhost:80 \\\n# a note\n\n  api.web:served", AT_ROOT),
        ('ENTRYPOINT ["gunicorn", "-b", "unix:sock"]\nCMD ["api.web:served"]', AT_ROOT),
        ("CMD uvicorn app:app\nCMD uvicorn api.web:served", AT_ROOT),
        ("HEALTHCHECK --interval=3s \\\n CMD python go.py\nENTRYPOINT python -m api", AT_ROOT),
        ('ENV APP=api.web:served\nCMD ["sh", "-c", "uvicorn $APP"]', AT_ROOT),
        ("CMD python web.py 'a;b' && uvicorn api.web:served 2>&1 | tee log", AT_ROOT),
        ("CMD flask --app api.web:served run", AT_ROOT),
        ("CMD uvicorn envs.mine.api.web:served", AT_ROOT),
        ("WORKDIR api\nCMD uvicorn web:served", IN_API),
        ('CMD ["/bin/bash", "-lc", "cd /srv/api&&exec uvicorn web:served"]', IN_API),
        ("CMD gunicorn --chdir=api web:served", IN_API),
        ("COPY --chown=me api/ /code\nWORKDIR /code\nCMD uvicorn web:served", IN_API),
        ('CMD ["./start.sh"]', IN_API),
        ("CMD uvicorn --app-dir api web:served", ("web", "served", "api", ".")),
        ("CMD gunicorn 'web:make(3)'", ("web", "make(3)", ".", ".")),
        ("ENV FLASK_APP web.py\nCMD flask run", ("web", "app", ".", ".")),
        ("CMD fastapi run web.py", ("web", "app", ".", ".")),
        ("CMD python -u go.py --port 80", ("go", "make('hard')", ".", ".")),
        ("CMD python api/go.py", ("go", "served", "api", ".")),
        ("CMD python -m api.go", ("api.go", "served", ".", ".")),
    ],
)
def test_each_way_to_start_a_server(tmp_path, ending, right):
    assert found(tmp_path, f"FROM python\nWORKDIR /srv\nCOPY . .\n{ending}\n") == right


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffCMD uvicorn api.web:served",
        "from python\r\n\tcmd\tuvicorn \\ \r\n api.web:served \r\n",
        "FROM a AS b\nWORKDIR /app/env\nCOPY . /app/env\nCMD uvicorn app:app\nFROM a\n"
        "COPY --from=b /app/env /app/env\nCMD cd /app/env && uvicorn api.web:served",
    ],
)
@pytest.mark.parametrize("name", ["Dockerfile", "server/Dockerfile"])
def test_each_way_to_write_the_file(tmp_path, name, text):
    assert found(tmp_path, text, name) == AT_ROOT


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0\xff",
        "CMD [",
        "CMD uvicorn gone:app",
        "CMD python go.py --easy",
        "CMD sh -c",
        "CMD uvicorn web:served & uvicorn api.web:served",
        "ENV ''",
    ],
)
def test_otherwise_it_is_a_usual_app_or_an_error(tmp_path, text):
    assert found(tmp_path, text) == ("app", "app", ".", ".")
    (tmp_path / "app.py").unlink()
    with pytest.raises(UsageError, match=r"no app in an openenv\.yaml or a Dockerfile"):
        app_in(tmp_path, "it")


async def test_it_runs_from_the_images_directory(tmp_path):
    game = """
def make(worth):
    class Env:
        def reset(self):
            return {"text": open("words.txt").read()}

        def step(self, action):
            return {}, worth, True

    return Env()
"""
    files = {"src/words.txt": "", "src/game.py": game}
    files["Dockerfile"] = "COPY src /app\nWORKDIR /app\nCMD gunicorn 'game:make(worth=4)'"
    result = await rollout.run(folder_with(tmp_path, files), nothing, episodes=2)
    assert result.cells[0].mean_reward == 4
