- id: boxaudit-check
  name: boxaudit check
  description: Checks the object-detection labels that a commit adds or changes.
  entry: boxaudit check --since HEAD
  language: python
  pass_filenames: false
  always_run: true
