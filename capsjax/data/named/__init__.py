"""The datasets that the project builds from their makers' files. A new one is a file and a row."""

from capsjax.data.named import cifar10, gtsrb, imagewoof, mnist, smallnorb, svhn

DATASETS = {
    dataset.name: dataset
    for dataset in (
        gtsrb.GTSRB,
        gtsrb.GTSRB_FINAL,
        mnist.MNIST,
        mnist.FASHION_MNIST,
        cifar10.CIFAR10,
        svhn.SVHN,
        svhn.SVHN_EXTRA,
        smallnorb.SMALLNORB,
        imagewoof.IMAGEWOOF,
    )
}
