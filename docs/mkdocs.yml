# build_site.py adds the folders and the navigation.
site_name: kvflash
use_directory_urls: false # so that it opens from a folder, with no server
strict: true
theme:
  name: material
  font: false # they would come from the network
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
extra_css: [site.css]
plugins: [] # search needs a server
markdown_extensions: [tables, md_in_html, pymdownx.highlight: { pygments_lang_class: true }, pymdownx.superfences]
not_in_nav: | # listings of the code that pages link to
  /tutorials/*/solutions/
  /refimpl/
  /cuda_kernels/
  /tests/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
