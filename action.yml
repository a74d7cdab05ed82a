name: boxaudit check
description: Checks the object-detection labels that a pull request adds or changes.
inputs:
  dataset:
    description: The dataset. The default is the one in pyproject.toml.
  since:
    description: The commit to compare with. Leave it empty to check everything.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  model:
    description: A model folder.
  url:
    description: A running boxaudit service, in place of a model.
  api-key:
    description: Its key.
  out:
    description: A folder for the report.
  extras:
    description: What to install beside the thin client. A model in pyproject.toml needs `engine`.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      id: python
      with:
        python-version: "3.11"
        update-environment: false
    - shell: bash
      # Inputs go through variables, so that none is ever read as shell code.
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
        # A branch's first push has only zeros before it.
        if [[ "$SINCE" =~ ^0+$ ]]; then SINCE=; fi
        "$RUNNER_TEMP/boxaudit/bin/boxaudit" check --github ${SINCE:+"--since=$SINCE"} ${MODEL:+"--model=$MODEL"} \
          ${URL:+"--url=$URL"} ${OUT:+"--out=$OUT"} ${DATASET:+-- "$DATASET"}
