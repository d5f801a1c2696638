site_name: jaxdict
theme: readthedocs
strict: true
nav:
  - Overview: index.md
  - Sparse coding: coding.md
  - Learning a dictionary: learning.md
  - Streams and saved states: streams.md
  - Choosing settings: choosing.md
  - Denoising, inpainting and sensing: restoration.md
  - Convolutional dictionaries: convolution.md
  - Classification: classification.md
  - Gradients, vmap and layers: gradients.md
  - Extending: extending.md
  - From scikit-learn or SPAMS: migrating.md
  - From SPORCO or alphacsc: migrating_convolution.md
  - Compiling, scripts and exports: compiling.md
  - Many devices: cluster.md
  - Installing and the CPU kernels: installing.md
  - Performance: performance.md
  - References: references.md
  - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: # The methods to override are listed once, on the classes that define them.
              - "!^_"
              - "!^(advance|check|distributed|empty_history|evaluate|promote|takes_\\w+)$"
              - "!^(bytes_per_signal|check_dictionary|cpu_kernel|joint|negligible_norm|penalty|shrinks_codes|support_limit)$"
              - "!^(solve|solve_problem|tangent_rule|kernel_number|noise_variance|prior_factors)$"
              - "!^(constrain|forget|online|project|restart|update)$"
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
