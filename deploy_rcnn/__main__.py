from deploy_rcnn.cli import main

main()
