name: skexpert
display_name: skexpert
categories: [Segmentation, Annotation, IO]
contributions:
  commands:
    - id: skexpert.segmenter
      title: Segment from scribbles
      python_name: skexpert._napari._widget:SegmenterWidget
    - id: skexpert.read
      title: Read an image with its calibration
      python_name: skexpert._napari._reader:get_reader
  widgets:
    - command: skexpert.segmenter
      display_name: Segment from scribbles
  readers:
    - command: skexpert.read
      accepts_directories: true
      filename_patterns:
        - "*.tif"
        - "*.tiff"
        - "*.btf"
        - "*.tf8"
        - "*.nii"
        - "*.nii.gz"
        - "*.h5"
        - "*.hdf5"
        - "*.hdf"
        - "*.zarr"
        - "*.czi"
        - "*.nd2"
        - "*.lif"
        - "*.dcm"
        - "*.dicom"
        - "*.ima"
        - "*.nrrd"
        - "*.nhdr"
        - "*.mha"
        - "*.mhd"
        - "*.mrc"
        - "*.mrcs"
        - "*.map"
        - "*.rec"
        - "*.mrc.gz"
        - "*.map.gz"
