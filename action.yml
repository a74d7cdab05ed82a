name: boxaudit check
description: Checks the object-detection labels that a pull request adds or changes.
inputs:
  dataset:
    description: The path of the dataset. The default is `dataset` under [tool.boxaudit.check] in pyproject.toml.
  since:
    description: Check only what has changed since this commit. Set it to an empty string to check everything.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  model:
    description: The path of a model folder, as written by `boxaudit fit` or `boxaudit audit`.
  url:
    description: The URL of a running boxaudit service, to use instead of `model`.
  api-key:
    description: The API key of the service at `url`.
  out:
    description: A folder to write the report to.
  extras:
    description: >-
      The boxaudit extras to install, separated by commas. The default is `engine` if `model` is given, and otherwise
      none. Set it to `engine` if your model is named in pyproject.toml.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      id: python
      with:
        python-version: "3.11"
        update-environment: false
    - shell: bash
      # Inputs are passed as environment variables, so that they cannot be interpreted as shell code.
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        DATASET: ${{ inputs.dataset }}
        SINCE: ${{ inputs.since }}
        MODEL: ${{ inputs.model }}
        URL: ${{ inputs.url }}
        BOXAUDIT_API_KEY: ${{ inputs.api-key }}
        OUT: ${{ inputs.out }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/boxaudit"
        extras="${EXTRAS:-${MODEL:+engine}}"
        "$RUNNER_TEMP/boxaudit/bin/pip" install --quiet "$GITHUB_ACTION_PATH${extras:+[$extras]}"
        # On a branch's first push, GitHub gives the previous commit as all zeros. Check everything in that case.
        if [[ "$SINCE" =~ ^0+$ ]]; then SINCE=; fi
        "$RUNNER_TEMP/boxaudit/bin/boxaudit" check --github ${SINCE:+"--since=$SINCE"} ${MODEL:+"--model=$MODEL"} \
          ${URL:+"--url=$URL"} ${OUT:+"--out=$OUT"} ${DATASET:+-- "$DATASET"}
