# build_site.py adds the folders and the navigation.
site_name: kvflash
use_directory_urls: false # so that it opens from a folder, with no server
strict: true
theme:
  name: material
  font: false # they would come from the network
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
  palette: # the first follows the system's, and a button in the header goes through the three
    - media: "(prefers-color-scheme)"
      toggle: { icon: material/brightness-auto, name: Switch to the light theme }
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/brightness-7, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/brightness-4, name: Follow the system's theme }
extra_css: [site.css]
extra_javascript: [notebook.js]
extra:
  polyfills: [iframe-worker.js]
plugins: [search, offline]
hooks: [site_hooks.py]
markdown_extensions:
  - tables
  - md_in_html
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true, inline_syntax: [dollar], block_syntax: [dollar] }
not_in_nav: | # listings of the code that pages link to
  /tutorials/*/solutions/
  /refimpl/
  /cuda_kernels/
  /tests/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
